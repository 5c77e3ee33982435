"""Train the presets that zoo/presets.json defines, and write their cards.

python -m benchmarks.presets finish '*'    trains, audits, scores the exported files and installs
python -m benchmarks.presets run '*'       only trains and audits, which needs no TensorFlow
python -m benchmarks.presets audit '*'     audits the installed presets again
python -m benchmarks.presets page          writes presets.md from the cards
"""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from benchmarks import pages
from benchmarks.preset_cards import DEFINITIONS, PLAN, TRAINED, Card, read_cards, write_card
from renn_tf._utils.files import replace_atomically, write_text
from renn_tf.audit.evaluation.levels import LEVELS
from renn_tf.audit.records import TOPICS
from renn_tf.cli.options import data as data_options
from renn_tf.cli.options import run as run_options
from renn_tf.cli.output import GroupedCommand
from renn_tf.cli.startup import load_keras
from renn_tf.errors import RennError
from renn_tf.experiments.datasets import DATASETS
from renn_tf.experiments.plan import Plan, Run
from renn_tf.experiments.results import AuditSettings
from renn_tf.facts import describe_leakage

if TYPE_CHECKING:
    from renn_tf.data import Data, Split
    from renn_tf.experiments.runner import Runner
    from renn_tf.models import SplitModel

OUT = Path("runs/presets")
CREDITS = {
    "fashion_mnist": "Xiao, Rasul and Vollgraf 2017; Zalando; MIT licence",
    "cifar10": "Krizhevsky 2009",
    "cifar100": "Krizhevsky 2009",
}

PresetNames = Annotated[list[str], typer.Argument(metavar="PRESET...", help="Names or patterns.")]
TrainedDirectory = Annotated[
    Path, typer.Option(file_okay=False, help="The directory of presets and their cards.")
]


def install_preset(name: str, runner: Runner, trained: Path) -> None:
    """Evaluate a trained and audited preset's exported files, and write it and its card to `trained`."""
    from renn_tf import costs

    run = PLAN.runs[name]
    result = runner.get_trained_result(run)
    baseline = runner.get_trained_result(PLAN.runs[f"{name}-twin"]) if DEFINITIONS[name].twin else None
    if result.audit is None:
        raise RennError(f"{name} has no audit, which every preset requires. Run the audit stage first.")
    model = runner.load_model(run)
    test = runner.load_training_data(run).test
    model_costs = costs.measure(model)
    card = Card(
        architecture=run.architecture,
        method=model.method,
        d=model.d,
        input_shape=model.image_shape,
        data=DATASETS[run.data].title,
        credit=CREDITS[run.data],
        accuracy=_measure_exported_accuracy(model, test),
        twin_accuracy=baseline.test.accuracy if baseline and baseline.test else None,
        device_share=model_costs.device_share,
        costs=asdict(model_costs),
        changed_answers=_measure_label_change_rate(model, test),
        server_learns=describe_leakage(model.guarantee()),
        protection=model.protection(),
        audit=result.audit.summary,
        run=result,
        twin=baseline,
    )
    with replace_atomically(trained / f"{name}.keras") as temporary:
        shutil.copyfile(runner.out / name / "model.keras", temporary)
    write_card(trained, name, card)


def _measure_exported_accuracy(model: SplitModel, test: Split) -> float:
    from renn_tf import export, scoring
    from renn_tf.client import Client

    with tempfile.TemporaryDirectory() as directory:
        export.save_bundle(model, directory, trust_server=True)
        with Client(directory) as client:
            return scoring.evaluate(client.predict, test, model.d)["accuracy"]


def _measure_label_change_rate(model: SplitModel, test: Split) -> float:
    """Return the fraction of images whose predicted label changes in a repeated request."""
    from renn_tf import scoring

    first = scoring.to_predicted_labels(scoring.map_batches(model.predict_on_batch, test, model.d))
    second = scoring.to_predicted_labels(scoring.map_batches(model.predict_on_batch, test, model.d))
    return float((first != second).mean())


def reaudit_preset(name: str, data: Data, trained: Path, out: Path) -> None:
    """Audit an installed preset, and update its card."""
    from renn_tf import zoo
    from renn_tf.experiments.runner import run_audit

    card = read_cards(trained)[name]
    model = zoo.load(trained / f"{name}.keras")
    audit = run_audit(model, data, out / name / "audit", AuditSettings(effort="quick", seed=0))
    updated_card = msgspec.structs.replace(
        card,
        changed_answers=_measure_label_change_rate(model, data.test),
        protection=model.protection(),
        audit=audit.summary,
        run=msgspec.structs.replace(card.run, audit=audit),
    )
    write_card(trained, name, updated_card)


def render_page(cards: Mapping[str, Card]) -> str:
    """Return presets.md."""
    runs = {run.name: run for card in cards.values() for run in (card.run, card.twin) if run}
    initial_weights = {name: _describe_initial_weights(card, cards) for name, card in cards.items()}
    return pages.render_template(
        "presets.md.j2",
        cards=cards,
        runs=runs,
        initial_weights=initial_weights,
        topics=TOPICS,
        get_strictest_decision=_get_strictest_decision,
    )


def _get_strictest_decision(cards: list[Card]) -> str:
    """Return the audit decision of the most exposed of `cards`, which share one protection."""
    audits = [card.run.audit for card in cards]
    verdicts = [audit.verdict for audit in audits if audit and audit.verdict]
    return max(verdicts, key=lambda verdict: LEVELS.index(verdict.picture.level)).decision


def _describe_initial_weights(card: Card, cards: Mapping[str, Card]) -> str:
    """Describe a preset's initial weights. Their source preset may have been retrained since."""
    trained = card.twin or card.run
    start = trained.settings.start if trained.settings else None
    if start is None:
        return "random weights"
    if any(
        candidate.run.model and candidate.run.model.sha256 == start.sha256 for candidate in cards.values()
    ):
        return f"`{start.name}`"
    return f"earlier weights of `{start.name}`, with SHA-256 {start.sha256[:8]}…"


def _select_presets(names: list[str]) -> list[Run]:
    """Return the presets that match `names`, without their baselines."""
    return Plan(PLAN.runs[name] for name in DEFINITIONS).select(names)


app = pages.create_app(__doc__)
app.command("run", cls=GroupedCommand)(
    run_options.make_run_command("Start or resume runs.", lambda: PLAN, OUT)
)


@app.command(cls=GroupedCommand)
def finish(
    names: PresetNames,
    out: run_options.OutputDirectory = OUT,
    data: run_options.LocalDatasets = None,
    data_dir: data_options.DataDir = None,
    trained: TrainedDirectory = TRAINED,
    to: pages.PageDirectory = pages.DIRECTORY,
) -> None:
    """Run the remaining train and audit stages, install the presets, and write the page."""
    selected = _select_presets(names)
    local_datasets = run_options.parse_local_datasets(data)
    load_keras()
    from renn_tf.experiments.runner import Runner

    runner = Runner(out, out / "results", local_datasets, data_dir=data_dir)
    for run in selected:
        if DEFINITIONS[run.name].twin:
            runner.train(PLAN.runs[f"{run.name}-twin"])
        runner.train(run)
        runner.audit(run)
        install_preset(run.name, runner, trained)
        write_page(trained, to)


@app.command("audit")
def audit_installed(
    names: PresetNames,
    out: run_options.OutputDirectory = OUT,
    data: run_options.LocalDatasets = None,
    data_dir: data_options.DataDir = None,
    trained: TrainedDirectory = TRAINED,
) -> None:
    """Audit installed presets again, and update their cards. `page` then writes the page."""
    selected = _select_presets(names)
    local_datasets = run_options.parse_local_datasets(data)
    load_keras()
    for run in selected:
        reaudit_preset(run.name, DATASETS[run.data].load(local_datasets, data_dir, None), trained, out)


@app.command("page")
def write_page(trained: TrainedDirectory = TRAINED, to: pages.PageDirectory = pages.DIRECTORY) -> None:
    """Write presets.md from the cards."""
    write_text(to / "presets.md", render_page(read_cards(trained)))


if __name__ == "__main__":
    pages.run_app(app)
