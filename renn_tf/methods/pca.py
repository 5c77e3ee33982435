"""AutoGAN-DRP's baselines: a code of principal components, with or without Laplace noise."""

from typing import Any

import keras
import numpy as np
from keras import ops

from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.errors import RennError
from renn_tf.methods.autogan import networks as autogan_networks
from renn_tf.methods.base import Method
from renn_tf.methods.baselines import NO_BOUND_CLAUSE
from renn_tf.models import SplitModel
from renn_tf.options import PcaLaplaceOptions, PcaOptions

_PROJECTION_LAYER_NAME = "components"

# The coefficients in erfc(x) = t exp(-x^2 + polynomial(t)) with t = 1 / (1 + x / 2), highest power first.
# The relative error is below 1.2e-7 for every x >= 0 (Press et al., Numerical Recipes, section 6.2).
_ERFC_POLYNOMIAL = (
    0.17087277,
    -0.82215223,
    1.48851587,
    -1.13520398,
    0.27886807,
    -0.18628806,
    0.09678418,
    0.37409196,
    1.00002368,
    -1.26551223,
)


@keras.saving.register_keras_serializable(package="renn_tf")
class AddLaplaceNoise(keras.Layer):
    """Map `[feature, normals]` to the feature plus Laplace noise of `scale`, in both training and inference.

    A standard normal z becomes the Laplace variate of the same quantile, `-sign(z) log erfc(|z| / sqrt 2)`.
    erfc is approximated with elementary ops, because the mobile GPU delegate has no error function.
    """

    def __init__(self, scale: float, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.scale = scale

    def call(self, inputs: list[Tensor]) -> Tensor:
        feature, normals = inputs
        magnitude = ops.maximum(ops.abs(normals), 1e-12)
        t = 1.0 / (1.0 + magnitude * 8**-0.5)  # 1 / (1 + x / 2), for x = |z| / sqrt 2
        polynomial = _ERFC_POLYNOMIAL[0]
        for coefficient in _ERFC_POLYNOMIAL[1:]:
            polynomial = t * polynomial + coefficient
        sign = normals / magnitude
        minus_log_erfc = magnitude * magnitude * 0.5 - ops.log(t) - polynomial
        return feature + sign * minus_log_erfc * self.scale

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> Config:
        return {**super().get_config(), "scale": self.scale}


@keras.saving.register_keras_serializable(package="renn_tf")
class PcaModel(SplitModel):
    """A `SplitModel` whose extractor is a fixed projection, set by `adapt`. `fit` trains only the classifier.

    Until `adapt` has run, training, evaluation, prediction, export and audit raise `RennError`.
    """

    def adapt(self, images: np.ndarray) -> None:
        """Fit the principal components to training images of shape `(count, H, W, C)` in [0, 255].

        Each element of the code then has mean 0 and variance 1 on these images.
        """
        from sklearn.decomposition import PCA

        code_size = self.feature_shape[0]
        if not hasattr(images, "shape"):
            raise RennError("`adapt` takes an array of images, such as `data.train.arrays(4096)[0]`.")
        pixels = ops.convert_to_numpy(self._validate_images(images)).astype(np.float64) / 255
        if not np.isfinite(pixels).all():
            raise RennError("`images` must be in [0, 255], but contains NaN or infinity.")
        rank_error = RennError(
            f"These {len(pixels)} images vary in fewer than {code_size} directions. Pass more images, or "
            "reduce `code_size`."
        )
        if len(pixels) <= code_size or not np.ptp(pixels, axis=0).any():
            raise rank_error
        pca = PCA(code_size, random_state=0).fit(pixels.reshape(len(pixels), -1))
        stddevs = np.sqrt(pca.explained_variance_)
        if stddevs[-1] < 1e-6 * stddevs[0]:
            raise rank_error
        kernel = pca.components_.T / stddevs
        self.extractor.get_layer(_PROJECTION_LAYER_NAME).set_weights([kernel, -pca.mean_ @ kernel])

    def protection(self) -> str:
        self._check_adapted()  # both export and the audit call this method
        return super().protection()

    def make_train_function(self, force: bool = False) -> Any:
        self._check_adapted()
        return super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> Any:
        self._check_adapted()
        return super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> Any:
        self._check_adapted()
        return super().make_predict_function(force)

    def _get_learnable_submodels(self) -> list[keras.Model]:
        return [self.processor]  # `adapt` sets the extractor's weights, which does not count as training

    def _check_adapted(self) -> None:
        if not self.extractor.get_layer(_PROJECTION_LAYER_NAME).get_weights()[0].any():
            raise RennError(
                f"This {self.method} model has no components yet. Call `model.adapt(images)` first."
            )


class Pca(Method[PcaOptions]):
    """AutoGAN-DRP's classifier on principal components. Every name in `networks` builds the same model."""

    name = "pca"
    options_class: type[PcaOptions] = PcaOptions
    networks = tuple(autogan_networks.GENERATOR_SPECS)
    statement = f"The code is short, but {NO_BOUND_CLAUSE}"

    def build(
        self,
        network: str,
        shape: tuple[int, ...],
        classes: int,
        width: float,
        options: PcaOptions,
        **task: Any,
    ) -> PcaModel:
        autogan_networks.check_code_size(options.code_size, shape)
        processor = autogan_networks.build_classifier(options.code_size, classes)
        head = autogan_networks.build_head(classes, task["multi_label"])
        noise = None
        if isinstance(options, PcaLaplaceOptions):
            noise = AddLaplaceNoise(float(options.noise_scale), name="noise")
        extractor = _build_projection(shape, options.code_size)
        return PcaModel(extractor, processor, head, noise=noise, method=self.name, name=self.name, **task)

    def recipe(self, architecture: str) -> dict[str, Any]:
        return {
            "epochs": 100,
            "batch_size": 32,
            "learning_rate": 0.01,
            "shift": 0.0,
            "flip": False,
            "steps_per_execution": 16,
        }


class PcaLaplace(Pca):
    """`Pca` with Laplace noise of `noise_scale` added to the code."""

    name = "pca_laplace"
    options_class = PcaLaplaceOptions
    statement = f"The code is short and noisy, but {NO_BOUND_CLAUSE}"


def _build_projection(shape: tuple[int, ...], code_size: int) -> keras.Model:
    """Build the extractor, which outputs zeros until `PcaModel.adapt` sets its weights."""
    image = keras.Input(shape, name="image")
    x = keras.layers.Rescaling(1 / 255, dtype="float32")(image)
    x = keras.layers.Flatten(dtype="float32")(x)
    projection = keras.layers.Dense(
        code_size, kernel_initializer="zeros", trainable=False, dtype="float32", name=_PROJECTION_LAYER_NAME
    )
    return keras.Model(image, projection(x), name="extractor")
