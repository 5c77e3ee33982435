"""Prevent a replica of a `tf.distribute` strategy from training on an empty batch.

An epoch's last batch can have fewer rows than there are replicas. The mean of zero rows is NaN, which would
permanently corrupt the moving statistics of a batch norm.
"""

import keras

from renn_tf._utils.types import Tensor


def fill_empty_batch(batch: Tensor) -> Tensor:
    """Return this replica's batch of `(x, y, ...)`, or if that is empty, one row of another replica's.

    With one replica, or on another backend, the batch is returned as it is.
    """
    if keras.backend.backend() != "tensorflow":
        return batch
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return batch

    row_count = tf.shape(keras.tree.flatten(batch)[0])[0]
    # Gather the row counts of all replicas. The replica with the most rows broadcasts its first row.
    replica_one_hot = tf.one_hot(context.replica_id_in_sync_group, context.num_replicas_in_sync)
    row_counts = context.all_reduce("SUM", replica_one_hot * tf.cast(row_count, tf.float32))
    is_source = tf.gather(replica_one_hot, tf.argmax(row_counts))
    missing_row_count = tf.cast(tf.equal(row_count, 0), tf.int32)

    def fill_tensor(tensor: Tensor) -> Tensor:
        if tensor is None:
            return None
        # Every replica contributes a row of the same shape, and all but the source's are zero.
        first_row = tf.reduce_sum(tf.cast(tensor[:1], tf.float32), axis=0, keepdims=True)
        source_row = context.all_reduce("SUM", first_row * is_source)
        result = tf.concat([tensor, tf.cast(source_row, tensor.dtype)[:missing_row_count]], axis=0)
        return tf.ensure_shape(result, [None, *tensor.shape[1:]])

    return keras.tree.map_structure(fill_tensor, batch)
