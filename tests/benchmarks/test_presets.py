import msgspec
import pytest

from benchmarks import pages, preset_cards, presets
from renn_tf import zoo
from renn_tf._utils.hashing import compute_file_sha256
from renn_tf.errors import RennError
from renn_tf.experiments.results import read_result, write_result
from renn_tf.experiments.runner import Runner
from tests.experiments import fake_results

NAME = "lenet_fashion_mnist_bounded"


def test_committed_page_matches_cards():
    committed = (pages.DIRECTORY / "presets.md").read_text(encoding="utf-8")
    assert committed == presets.render_page(preset_cards.read_cards(preset_cards.TRAINED))


def test_shipped_presets_match_cards_and_definitions():
    cards = preset_cards.read_cards(preset_cards.TRAINED)
    assert set(cards) == set(zoo.presets()) == {path.stem for path in preset_cards.TRAINED.glob("*.keras")}
    for name, card in cards.items():
        run = card.run
        definition = preset_cards.DEFINITIONS[name]
        assert run.model.sha256 == compute_file_sha256(preset_cards.TRAINED / f"{name}.keras")
        assert definition.options.items() <= run.model.options.items()
        assert definition.recipe.items() <= run.settings.recipe.items()
        assert card.audit == run.audit.summary
        assert run.audit.settings.effort != "tiny" and run.settings.limit is None
        assert (card.twin is None) == (definition.twin is None)
        if card.twin is not None:
            assert run.budget == card.twin.budget


def test_page_reports_replaced_initial_weights():
    cards = preset_cards.read_cards(preset_cards.TRAINED)
    selected_cards = {name: cards[name] for name in ("resnet20_cifar10", "resnet32_cifar10")}
    assert "| `resnet20_cifar10` | 1 |" in presets.render_page(selected_cards)
    selected_cards["resnet20_cifar10"] = cards["lenet_cifar10"]
    assert "| earlier weights of `resnet20_cifar10`" in presets.render_page(selected_cards)


def test_page_attributes_converted_preset_training_to_baseline():
    text = presets.render_page(preset_cards.read_cards(preset_cards.TRAINED))
    assert "| `resnet20_cifar10_masked` | none: it is `resnet20_cifar10_masked-twin`, converted |" in text
    assert "| `resnet20_cifar10_masked-twin` | 45,000 images" in text


def test_page_shows_strictest_warning_per_protection():
    cards = preset_cards.read_cards(preset_cards.TRAINED)
    selected_cards = {name: cards[name] for name in ("lenet_cifar10", "resnet20_cifar10")}
    assert [card.run.audit.verdict.picture.level for card in selected_cards.values()] == [
        "partly hidden",
        "exposed",
    ]
    warning = "**Do not ship this model if the server must not see users' pictures.**"
    assert f"`lenet_cifar10`, `resnet20_cifar10`:\n{warning}" in presets.render_page(selected_cards)


@pytest.mark.slow
def test_install_preset_writes_model_and_card(tmp_path, eager):
    results = tmp_path / "results"
    trained = tmp_path / "trained"
    runner = Runner(tmp_path, results, {"fashion_mnist": "sample"}, {"epochs": 1}, width=0.1, limit=32)
    runner.train(preset_cards.PLAN.runs[NAME])
    with pytest.raises(RennError, match=r"twin\.json.*train stage"):
        presets.install_preset(NAME, runner, trained)
    write_result(
        results / f"{NAME}-twin.json", fake_results.make_result(1.0, audited=False, name=f"{NAME}-twin")
    )
    with pytest.raises(RennError, match="has no audit"):
        presets.install_preset(NAME, runner, trained)
    assert not trained.exists()

    path = results / f"{NAME}.json"
    write_result(path, msgspec.structs.replace(read_result(path), audit=fake_results.make_audit()))
    presets.install_preset(NAME, runner, trained)
    presets.write_page(trained, tmp_path)
    card = preset_cards.read_cards(trained)[NAME]
    assert zoo.load(trained / f"{NAME}.keras").guarantee() == card.run.model.guarantee
    text = (tmp_path / "presets.md").read_text(encoding="utf-8")
    assert f"| at most 8 bits | {card.accuracy:.2%} |" in text
    assert f"| `{NAME}` | exposed | exposed | exposed | 0.200 |" in text and "**Do not ship.**" in text
    assert f"| random weights | 1 | {card.run.training.validation_accuracy:.2%} | 100.00% |" in text
