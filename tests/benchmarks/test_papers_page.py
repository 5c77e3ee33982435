import pytest

from benchmarks import faces_plan, pages, papers_page
from benchmarks.claims import autogan_paper
from renn_tf import zoo
from renn_tf._utils.files import write_json
from renn_tf.experiments.results import write_result
from tests.experiments.fake_results import make_result


def make_face_result(setting, effort="quick"):
    distances = {"training_reconstructor": 0.08, "fresh_attacker": 0.02}
    return {
        "effort": effort,
        "accuracy": 0.99 if setting.code_size == 7 else 0.6,
        "test_images": 360,
        "people": 40,
        "person_accuracy": 0.5,
        "distances": {
            name: {"value": x, "low": x - 0.001, "high": x + 0.001} for name, x in distances.items()
        },
    }


def test_committed_page_matches_results():
    assert (pages.DIRECTORY / "papers.md").read_text(encoding="utf-8") == papers_page.render_page(
        pages.RESULTS
    )


def test_page_flags_only_narrowed_networks():
    text = papers_page.render_page(pages.RESULTS)
    assert "ResNet-56, CIFAR-100, 20 superclasses, narrowed:" in text
    assert "LeNet, CIFAR-10:" in text and "LeNet, CIFAR-10, narrowed" not in text


def test_page_reports_verdicts_for_both_papers(tmp_path):
    write_result(tmp_path / "paper" / "lenet-cifar10-d3.json", make_result())
    for setting, seed in faces_plan.list_runs():
        write_json(tmp_path / "faces" / f"{setting.format_name(seed)}.json", make_face_result(setting))
    papers_page.write_page(tmp_path, tmp_path)
    text = (tmp_path / "papers.md").read_text(encoding="utf-8")
    error = 1 - zoo.presets()["lenet_cifar10"]["accuracy"]
    assert f"| LeNet, CIFAR-10 | `lenet_cifar10` | {error:.2%} | 11.45% |" in text
    assert "| d = 3 | 11.45% | 20.00% | 0.230 | 0.240 | 0.100 |" in text and "| d = 2 |" not in text
    for expected in (
        "cannot recover the input | **Does not hold**",
        "AT&T and Yale B | **Holds**",
        'on CelebA" is not tested',
        "the code's size | **Holds**",
        "most accurate structure | **Too close to call**",
        "reconstructor of the training | **Holds**",
        "the model and the training data | **Does not hold**",
        "who the person is | **Does not hold**",
    ):
        assert expected in text


@pytest.mark.parametrize(("effort", "count"), [("quick", 2), ("tiny", 0)])
def test_epsilon_claim_ignores_tiny_effort(effort, count):
    results = {setting: [make_face_result(setting, effort)] for setting, _ in faces_plan.list_runs()}
    (claim,) = (claim for claim in autogan_paper.evaluate_claims(results) if "an attacker" in claim.statement)
    assert len(claim.evidence) == count
