"""Render autogan.md and its two plots from the results of `benchmarks.faces`."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import faces_plan, pages
from benchmarks.faces_plan import (
    CELEBA,
    CODE_SIZES,
    DATASET_TITLES,
    GROUPS,
    METHODS,
    Result,
    Results,
    Setting,
)
from renn_tf._utils.files import replace_atomically, write_text
from renn_tf.experiments.markdown import format_table

PLOTS = {"accuracy": "images/autogan_accuracy.png", "distance": "images/autogan_distance.png"}
DISTANCES = {
    "training_reconstructor": "Training reconstructor",
    "fresh_attacker": "Fresh attacker",
    "mean_image": "Mean image",
}
_MISSING = "not measured"
_IDENTIFICATION_TITLES = ("Person named", "Found in the gallery", "Found among 100")

type ValueGetter = Callable[[Result], float]


def write_page(results: Results, directory: Path) -> None:
    """Write the page and its plots."""
    _write_plot(results, _draw_accuracy, directory / PLOTS["accuracy"])
    _write_plot(results, _draw_distance, directory / PLOTS["distance"])
    write_text(directory / "autogan.md", render_page(results))


def render_page(results: Results) -> str:
    """Return autogan.md."""
    runs = [run for seeds in results.values() for run in seeds]
    machines = {f"{run['machine']['hardware']} ({run['machine']['backend']} backend)" for run in runs}
    return pages.render_template(
        "autogan.md.j2",
        plots=PLOTS,
        width=faces_plan.WIDTHS["cnn"],
        bits=faces_plan.BITS,
        machines=sorted(machines),
        steps=sorted({run["steps"] for run in runs}),
        efforts=sorted({run["effort"] for run in runs}),
        tables={
            "groups": format_table(
                ["Data", "Method", *(f"{n} groups" for n in GROUPS)], _iter_group_rows(results)
            ),
            "leaks": format_table(
                ["Data", "Method", *DISTANCES.values(), "Person named", "By chance"],
                _iter_leakage_rows(results),
            ),
            "audits": format_table(
                ["Data", "Server sees", "Accuracy", *_IDENTIFICATION_TITLES, "Membership AUC", "RMSE"],
                _iter_audit_rows(results),
            ),
            "sizes": format_table(
                ["Data", "Method", *(f"{n} numbers" for n in CODE_SIZES[:-1])], _iter_code_size_rows(results)
            ),
            "epsilon": format_table(
                ["Data", "ε", "Accuracy", *DISTANCES.values(), "Runs that meet ε"],
                _iter_epsilon_rows(results),
            ),
            "structures": format_table(
                ["Data", "Structure", "Width", "Multiply-adds", "Accuracy", "Fresh attacker"],
                _iter_structure_rows(results),
            ),
        },
    )


def _get_accuracy(run: Result) -> float:
    return run["accuracy"]


def _make_distance_getter(name: str) -> ValueGetter:
    return lambda run: run["distances"][name]["value"]


def _format_cell(runs: Sequence[Result], get_value: ValueGetter = _get_accuracy, percent: bool = True) -> str:
    """Format the mean over seeds, with the standard deviation if there are several."""
    if not runs:
        return _MISSING
    factor = 100 if percent else 1
    digits = 1 if percent else 4
    unit = "%" if percent else ""
    values = [factor * get_value(run) for run in runs]
    stddev_text = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{stddev_text}{unit}"


def _format_distance_cells(runs: Sequence[Result]) -> list[str]:
    return [
        _format_cell(runs, _make_distance_getter(name), percent=False)
        if name in runs[0]["distances"]
        else "none"
        for name in DISTANCES
    ]


def _iter_group_rows(results: Results) -> Iterator[list[str]]:
    for data, title in DATASET_TITLES.items():
        for method, name in METHODS.items():
            yield [title, name, *(_format_cell(results.get(Setting(data, n, method), [])) for n in GROUPS)]
    yield ["Part of CelebA", "AutoGAN", *(_format_cell(results.get(Setting(CELEBA, n), [])) for n in GROUPS)]


def _iter_audit_rows(results: Results) -> Iterator[list[str]]:
    def make_attack_getter(metric: str, field: str = "value") -> ValueGetter:
        return lambda run: run["audit"]["strongest"][metric][field]

    def get_identification_rate(run: Result) -> float:
        return max(make_attack_getter("private_label_accuracy")(run), run["person_accuracy"])

    rate_getters = (
        _get_accuracy,
        get_identification_rate,
        make_attack_getter("gallery_hit_rate"),
        make_attack_getter("gallery_100_hit_rate"),
    )
    value_getters = (make_attack_getter("membership_auc"), make_attack_getter("reconstruction_rmse"))
    for data, title in DATASET_TITLES.items():
        audited = {
            setting: results[setting]
            for setting in faces_plan.list_audited_settings(data)
            if results.get(setting)
        }
        for setting, runs in audited.items():
            cells = [_format_cell(runs, get_value) for get_value in rate_getters]
            cells += [_format_cell(runs, get_value, percent=False) for get_value in value_getters]
            yield [title, f"{setting.bits:g} bits" if setting.bits else "the paper's code", *cells]
        if audited:
            setting, runs = audited.popitem()  # all have the same groups and gallery
            groups = setting.groups
            # The number of candidates for each of `_IDENTIFICATION_TITLES`.
            sizes = (runs[0]["people"], runs[0]["audit"]["summary"]["gallery_size"], 100)
            group_chances = [f"{groups} in {size} = {groups / size:.1%}" for size in sizes]
            membership_auc = 1 - 1 / (2 * groups)
            yield [title, "the group alone", "", *group_chances, f"{membership_auc:.4f}", ""]
            mean_image = _format_cell(
                runs, make_attack_getter("reconstruction_rmse", "baseline"), percent=False
            )
            chances = [f"{1 / size:.1%}" for size in sizes]
            yield [title, "nothing", "", *chances, "0.5", mean_image]


def _iter_leakage_rows(results: Results) -> Iterator[list[str]]:
    for data, title in DATASET_TITLES.items():
        # PCA's code does not depend on the groups.
        rows = {f"AutoGAN, {n} groups": Setting(data, n) for n in GROUPS}
        rows |= {METHODS[method]: Setting(data, GROUPS[0], method) for method in ("pca", "pca_laplace")}
        for name, setting in rows.items():
            if runs := results.get(setting):
                identification_cell = _format_cell(runs, lambda run: run["person_accuracy"])
                known_group_count = setting.groups if setting.method == "autogan" else 1
                yield [
                    title,
                    name,
                    *_format_distance_cells(runs),
                    identification_cell,
                    f"{known_group_count / runs[0]['people']:.1%}",
                ]


def _iter_code_size_rows(results: Results) -> Iterator[list[str]]:
    for data, title in DATASET_TITLES.items():
        for method in ("autogan", "pca"):
            settings = faces_plan.list_code_size_settings(data, method)[:-1]
            yield [title, METHODS[method], *(_format_cell(results.get(setting, [])) for setting in settings)]


def _iter_epsilon_rows(results: Results) -> Iterator[list[str]]:
    for data, title in DATASET_TITLES.items():
        for setting in faces_plan.list_epsilon_settings(data)[1:]:
            if runs := results.get(setting):
                met = f"{sum(bool(run['met']) for run in runs)} of {len(runs)}"
                yield [title, f"{setting.epsilon:g}", _format_cell(runs), *_format_distance_cells(runs), met]


def _iter_structure_rows(results: Results) -> Iterator[list[str]]:
    for data, title in DATASET_TITLES.items():
        for setting in faces_plan.list_structure_settings(data):
            runs = [run for run in results.get(setting, []) if run["seed"] == 0]
            if runs:
                size = [f"{setting.width:g}", f"{runs[0]['device_macs'] / 1e6:.1f} M"]
                fresh_attacker_cell = _format_cell(
                    runs, _make_distance_getter("fresh_attacker"), percent=False
                )
                yield [title, f"`{setting.structure}`", *size, _format_cell(runs), fresh_attacker_cell]


def _write_plot(results: Results, draw: Callable[[Axes, Results, str], None], path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (data, title) in zip(
        figure.subplots(1, len(DATASET_TITLES)), DATASET_TITLES.items(), strict=True
    ):
        draw(axes, results, data)
        axes.set_title(title)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    with replace_atomically(path) as temporary:
        figure.savefig(temporary, dpi=100)


def _draw_accuracy(axes: Axes, results: Results, data: str) -> None:
    for method in ("autogan", "pca"):
        points: dict[float, list[Result] | None] = {
            setting.code_size: results.get(setting)
            for setting in faces_plan.list_code_size_settings(data, method)
        }
        _draw_series(axes, points, lambda run: 100 * run["accuracy"], METHODS[method])
    axes.axhline(100 / GROUPS[-1], color="0.4", linestyle=":", label="Chance")
    axes.set(xlabel="Numbers in the code", ylabel=f"Accuracy on {GROUPS[-1]} groups, %")
    axes.set(xticks=CODE_SIZES, ylim=(0, 102))


def _draw_distance(axes: Axes, results: Results, data: str) -> None:
    points = {setting.epsilon: results.get(setting) for setting in faces_plan.list_epsilon_settings(data)}
    for name, title in DISTANCES.items():
        _draw_series(axes, points, _make_distance_getter(name), title)
    axes.plot(list(points), list(points), color="0.4", linestyle=":", label="ε")
    axes.set(xlabel="ε in training", ylabel="Mean squared error", ylim=(0, None))


def _draw_series(
    axes: Axes, points: Mapping[float, list[Result] | None], get_value: ValueGetter, label: str
) -> None:
    values = {x: [get_value(run) for run in runs] for x, runs in points.items() if runs}
    means = [statistics.fmean(seeds) for seeds in values.values()]
    stddevs = [statistics.stdev(seeds) if len(seeds) > 1 else 0 for seeds in values.values()]
    axes.errorbar(list(values), means, stddevs, marker="o", markersize=4, capsize=3, label=label)
