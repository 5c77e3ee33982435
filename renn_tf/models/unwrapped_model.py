"""The base of models whose submodels are not wrapped in an encoder and a decoder."""

import keras

from renn_tf.models.base import BaseSplitModel
from renn_tf.models.split_model import SplitModel


# `zoo.build` and `convert` return a `SplitModel` for every method, so `isinstance` must hold for these too.
@SplitModel.register
class UnwrappedModel(BaseSplitModel):
    """A model that adds neither noise nor a rotation. A subclass implements `call` and `protocol`."""

    def _connect_submodels(
        self,
        extractor: keras.Model,
        processor: keras.Model | None,
        head: keras.Model,
        noise: keras.Layer | None,
        generator: keras.Model | None,
    ) -> None:
        if noise is not None or generator is not None:
            raise TypeError(f"A {type(self).__name__} takes neither noise nor a generator.")
        # Keras saves each submodel's weights under these attribute names, so stored models depend on them.
        self._extractor = extractor
        self.processor = processor
        self._head = head

    @property
    def extractor(self) -> keras.Model:
        """The first submodel of the network."""
        return self._extractor

    @property
    def head(self) -> keras.Model:
        """The last submodel of the network."""
        return self._head
