"""AutoGAN-DRP (Nguyen et al., arXiv 1902.10799): a short code, trained against a reconstructor."""

from typing import Any

import keras

from renn_tf.methods import gaussian_channel
from renn_tf.methods.autogan import networks as autogan_networks
from renn_tf.methods.autogan.codebook import Codebook
from renn_tf.methods.autogan.losses import Game
from renn_tf.methods.autogan.model import AutoGanModel
from renn_tf.methods.base import Method
from renn_tf.methods.baselines import NO_BOUND_CLAUSE
from renn_tf.models import SplitModel
from renn_tf.options import AutoGanOptions

__all__ = ["AutoGan", "AutoGanModel", "Game"]


class AutoGan(Method[AutoGanOptions]):
    """A generator on the device, and a classifier of its code on the server.

    With `bits`, a `Codebook` quantizes the code, and the Gaussian channel of `bounded` bounds its leakage.
    """

    name = "autogan"
    options_class = AutoGanOptions
    networks = tuple(autogan_networks.GENERATOR_SPECS)
    statement = f"The code is short and trained against one reconstructor, but {NO_BOUND_CLAUSE}"

    def build(
        self,
        network: str,
        shape: tuple[int, ...],
        classes: int,
        width: float,
        options: AutoGanOptions,
        **task: Any,
    ) -> AutoGanModel:
        spec = autogan_networks.GENERATOR_SPECS[network]
        code_size = options.code_size
        multi_label = task["multi_label"]
        autogan_networks.check_code_size(code_size, shape)
        processor = autogan_networks.build_classifier(code_size, classes)
        head = autogan_networks.build_head(classes, multi_label)

        noise = None
        final_layers: list[keras.Layer] = []
        if options.bits is not None:
            gaussian_channel.check_enough_bits(options.bits, classes, multi_label)
            norm_limit, noise = gaussian_channel.build_channel(options.bits, code_size)
            if not multi_label:
                final_layers.append(Codebook(classes, name="codebook"))
            final_layers.append(norm_limit)

        return AutoGanModel(
            autogan_networks.build_generator(spec, shape, code_size, width, final_layers),
            processor,
            head,
            noise=noise,
            reconstructor=autogan_networks.build_reconstructor(spec, shape, code_size, width),
            discriminator=autogan_networks.build_discriminator(shape),
            game={name: getattr(options, name) for name in Game.describe()},
            method=self.name,
            name=f"{network}_autogan",
            **task,
        )

    def protection(self, model: SplitModel) -> str:
        guarantee = model.guarantee()
        if guarantee is None:
            return self.statement
        return f"{gaussian_channel.describe_bound(guarantee)} The server learns the prediction by design."

    def recipe(self, architecture: str) -> dict[str, Any]:
        learning_rate = 0.0005 if architecture.startswith("vgg") else 0.001
        return {"epochs": 20, "batch_size": 32, "learning_rate": learning_rate, "shift": 0.03, "flip": False}
