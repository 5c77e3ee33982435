"""Synthetic faces, and one deterministic global step of AutoGAN-DRP that can also run in a subprocess."""

import sys

import numpy as np

IMAGE_SHAPE = (12, 12, 1)
LEARNING_RATE = 0.05
GAME_OPTIONS = {
    "alpha": 0.7,
    "beta": 0.4,
    "gamma": 2.0,
    "epsilon": 0.9,
    "penalty": 3.0,
    "local_steps": (2, 1, 3, 2),
}


def make_faces(identity_count=6, images_per_identity=20, seed=0):
    """Return images and identities. Each identity is a coarse random pattern, plus a little noise."""
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(30, 225, (identity_count, 4, 4, 1)).repeat(3, 1).repeat(3, 2)
    identities = np.arange(identity_count * images_per_identity) % identity_count
    images = patterns[identities] + rng.normal(0, 8, (len(identities), *IMAGE_SHAPE))
    return images.clip(0, 255).astype(np.uint8), identities


def make_batch():
    """Return two equal halves, so that batch norm sees the same statistics on one device and on two."""
    images, identities = make_faces(images_per_identity=1)
    return np.concatenate([images] * 2).astype(np.float32), np.concatenate([identities % 2] * 2)


def build_deterministic_model():
    """Build a model with fixed weights and no randomness in training, compiled with plain SGD."""
    import keras

    from renn_tf import zoo

    model = zoo.build("cnn", IMAGE_SHAPE, 2, "autogan", width=0.125, target_variance=0, **GAME_OPTIONS)
    for layer in model.extractor.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "sparse_categorical_crossentropy")
    return model


def run_global_step(model):
    """Return every weight after one batch, then the logs and the optimizer's iteration count."""
    images, labels = make_batch()
    logs = model.fit(images, labels, batch_size=len(images), shuffle=False, verbose=0).history
    losses = [logs[name][0] for name in ("loss", "distance", "discriminator_loss")]
    return [*model.get_weights(), np.array(losses), model.optimizer.iterations.numpy()]


if __name__ == "__main__":
    if sys.argv[1] == "mirrored":
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = build_deterministic_model()
    else:
        sys.modules["tensorflow"] = None
        model = build_deterministic_model()
    np.savez(sys.argv[2], *run_global_step(model))
