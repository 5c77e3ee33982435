"""The adversarial losses of AutoGAN-DRP."""

from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.options import GameOptions


class Game(GameOptions):
    """The loss weights and step counts of adversarial training, and the generator loss that they define."""

    def compute_privacy_loss(self, reconstruction_loss: Tensor, discriminator_loss: Tensor) -> Tensor:
        """Return the generator's loss without its classifier term."""
        violation = ops.relu(self.epsilon - reconstruction_loss)
        return self.penalty * violation - self.gamma * reconstruction_loss - self.beta * discriminator_loss


def compute_reconstruction_loss(pixels: Tensor, reconstructions: Tensor) -> Tensor:
    """Return L_R: the mean squared error between images in [0, 1] and their reconstructions."""
    return _compute_mean(ops.square(pixels - reconstructions))


def compute_discriminator_loss(target_logits: Tensor, reconstruction_logits: Tensor) -> Tensor:
    """Return L_D: the binary cross-entropy, with label 1 for target samples and 0 for reconstructions."""
    return _compute_mean(ops.softplus(-target_logits)) + _compute_mean(ops.softplus(reconstruction_logits))


def _compute_mean(values: Tensor) -> Tensor:
    """Return the mean, or 0 for a replica whose batch is empty."""
    count = ops.cast(ops.maximum(ops.size(values), 1), "float32")
    return ops.sum(ops.cast(values, "float32")) / count
