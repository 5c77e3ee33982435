"""`renn models`: list the trained presets, and the costs of each architecture."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from renn_tf.cli.output import format_table
from renn_tf.cli.startup import load_keras
from renn_tf.facts import describe_leakage

if TYPE_CHECKING:
    from renn_tf.costs import Costs
    from renn_tf.models import SplitModel


class ModelEntry(NamedTuple):
    """An architecture or a preset. Only a preset has an accuracy."""

    name: str
    input_shape: tuple[int, ...]
    d: int
    costs: Costs
    server_learns: str
    accuracy: float | None

    def to_json(self) -> dict[str, object]:
        """Return the entry as a flat dictionary that includes the cost fields."""
        fields = self._asdict()
        del fields["costs"]
        return fields | asdict(self.costs)


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[ARCH]...", help="All by default.")] = None,
    method: Annotated[str, typer.Option(help="The method to measure the architectures with.")] = "renn",
    d: Annotated[int | None, typer.Option("--d", help="Components that are rotated together.")] = None,
    cut: Annotated[str, typer.Option(help="'paper' or 'thin'.")] = "paper",
    width: Annotated[float, typer.Option(help="Scales the number of channels.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the trained presets and the architectures, with their size and what their server learns."""
    load_keras()
    from renn_tf import methods, zoo
    from renn_tf.zoo.deployments import DEFAULT_CLASS_COUNT, FACE_IMAGE_SHAPE

    method_networks = methods.get(method).networks
    architectures = []
    for name in names or method_networks or zoo.ARCHITECTURES:
        is_zoo_architecture = name in zoo.ARCHITECTURES and not method_networks
        shape = zoo.ARCHITECTURES[name].input_shape if is_zoo_architecture else FACE_IMAGE_SHAPE
        model = zoo.build(name, shape, DEFAULT_CLASS_COUNT, method, d, width=width, cut=cut)
        architectures.append(_make_architecture_entry(name, model))
    cards = {} if names else zoo.presets()
    presets = [_make_preset_entry(name, card) for name, card in cards.items()]

    if as_json:
        listing = {
            "architectures": [entry.to_json() for entry in architectures],
            "presets": [entry.to_json() for entry in presets],
            "methods": zoo.METHODS,
        }
        print(json.dumps(listing, indent=2))
        return
    if presets:
        print(f"Trained presets\n{_format_presets_table(presets)}\n")
    print(f"Architectures, as {method} with the {cut} cut and {DEFAULT_CLASS_COUNT} classes")
    print(f"{_format_architectures_table(architectures)}\n")
    method_labels = []
    for name, registered_method in methods.REGISTRY.items():
        if registered_method.networks:
            method_labels.append(f"{name} ({', '.join(registered_method.networks)})")
        else:
            method_labels.append(name)
    print(f"Methods, with the networks of those that have their own: {', '.join(method_labels)}.")


def _make_architecture_entry(name: str, model: SplitModel) -> ModelEntry:
    from renn_tf import costs

    return ModelEntry(
        name=name,
        input_shape=model.image_shape,
        d=model.d,
        costs=costs.measure(model),
        server_learns=describe_leakage(model.guarantee()),
        accuracy=None,
    )


def _make_preset_entry(name: str, card: dict[str, Any]) -> ModelEntry:
    """Read the entry from the model card, since loading every preset would take almost a minute."""
    from renn_tf.costs import Costs

    return ModelEntry(
        name=name,
        input_shape=tuple(card["input_shape"]),
        d=card["d"],
        costs=Costs(**card["costs"]),
        server_learns=card["server_learns"],
        accuracy=card["accuracy"],
    )


def _format_presets_table(presets: list[ModelEntry]) -> str:
    header = ["name", "input", "accuracy", "parameters", "device, int8", "a server learns"]
    rows = [
        [
            preset.name,
            "x".join(map(str, preset.input_shape)),
            f"{preset.accuracy:.2%}",
            f"{preset.costs.parameters:,}",
            f"{preset.costs.device_bytes / 1e6:.2f} MB",
            preset.server_learns,
        ]
        for preset in presets
    ]
    return format_table([header, *rows], "<".ljust(len(header), ">"))


def _format_architectures_table(architectures: list[ModelEntry]) -> str:
    header = [
        "name",
        "input",
        "d",
        "parameters",
        "device MACs",
        "server MACs",
        "device fraction",
        "request bytes",
    ]
    rows = [
        [
            entry.name,
            "x".join(map(str, entry.input_shape)),
            str(entry.d),
            f"{entry.costs.parameters:,}",
            f"{entry.costs.device_macs / 1e6:,.1f} M",
            f"{entry.costs.server_macs / 1e6:,.1f} M",
            f"{entry.costs.device_share:.1%}",
            f"{entry.costs.request_bytes:,}",
        ]
        for entry in architectures
    ]
    return format_table([header, *rows], "<".ljust(len(header), ">"))
