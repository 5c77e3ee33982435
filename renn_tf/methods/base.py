"""The base class of the privacy methods, and their registry."""

import math
from collections.abc import Mapping
from typing import Any, cast

from renn_tf.conversion import Parts
from renn_tf.conversion.graph import Graph, Node
from renn_tf.conversion.partition import Cut
from renn_tf.errors import make_unknown_name_error
from renn_tf.models.base import METHOD_REGISTRY, NO_BOUND_STATEMENT
from renn_tf.models.split_model import SplitModel
from renn_tf.options import Options

FLOAT32_BYTES = 4


class Method[OptionsT: Options]:
    """A way to protect the features. The base class cuts a network and sends the feature unprotected.

    For a custom training step, or for several rounds or servers, return a subclass of `SplitModel`.

    Attributes:
        name: The value that users pass as `method`.
        options_class: The subclass of `renn_tf.options.Options` that declares the method's options.
        networks: The names that `build` accepts, for a method that does not `split` arbitrary Keras models.
        statement: A one-line description of the method's privacy protection.
        exact: Whether a converted model computes the source's scores. If not, it needs training.
        servers: The number of servers. With 0, the method has no cuts.
        device_share: The maximum fraction of the weights that a selected cut should leave on the device.
        with_chosen_cuts: Option defaults that apply when the encoder's cut is selected automatically.
    """

    name: str
    options_class: type[Options] = Options
    networks: tuple[str, ...] = ()
    statement = NO_BOUND_STATEMENT
    exact = False
    servers = 1
    device_share = 1 / 3
    with_chosen_cuts: Mapping[str, object] = {}

    def options(self, given: Mapping[str, object]) -> OptionsT:
        """Return validated options, with defaults for the values that are None or missing in `given`."""
        return cast(OptionsT, self.options_class.parse(self.name, given))

    def blockers(self, graph: Graph, options: OptionsT) -> dict[Node, str]:
        """Map each node that is unsupported between the cuts to a description of it."""
        return {}

    def offloaded(self, cut: Cut) -> list[Node]:
        """Return the nodes that a server runs."""
        return cut.processor

    def traffic(self, cut: Cut, options: OptionsT) -> tuple[int, int, int]:
        """Return the rounds, the total request bytes and the total reply bytes for one image."""
        bytes_per_element = FLOAT32_BYTES * getattr(options, "d", 1)
        request_bytes = bytes_per_element * math.prod(cut.sent.shape[1:])
        reply_bytes = bytes_per_element * math.prod(cut.returned.shape[1:])
        return 1, request_bytes, reply_bytes

    def split(self, parts: Parts, options: OptionsT, **settings: Any) -> SplitModel:
        """Build the model from a partitioned network. `settings` are passed to `SplitModel`."""
        return SplitModel(parts.extractor(), parts.processor(), parts.head(), **settings)

    def build(
        self,
        network: str,
        shape: tuple[int, ...],
        classes: int,
        width: float,
        options: OptionsT,
        **task: Any,
    ) -> SplitModel:
        """Build the model for one of `networks`. `task` contains `multi_label` and `class_names`."""
        raise NotImplementedError

    def recipe(self, architecture: str) -> dict[str, Any]:
        """Return the fields of `training.Recipe` that override the architecture's recipe."""
        return {}

    def protection(self, model: SplitModel) -> str:
        """Return the privacy statement for `model`. It must never overstate the protection."""
        return self.statement


REGISTRY = cast(dict[str, Method], METHOD_REGISTRY)


def register(method: Method) -> None:
    """Make `method` available to `convert`, `zoo.build` and the command line."""
    REGISTRY[method.name] = method


def get(name: str) -> Method:
    """Return the registered method called `name`."""
    if name not in REGISTRY:
        raise make_unknown_name_error("method", name, REGISTRY)
    return REGISTRY[name]
