import keras
import numpy as np

from renn_tf.audit.batching import predict_in_batches


def test_predict_in_batches_discards_padding():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(2.0)])
    values = np.arange(14, dtype=np.float32).reshape(7, 2)
    np.testing.assert_array_equal(predict_in_batches(model, values, batch_size=3), 2 * values)
