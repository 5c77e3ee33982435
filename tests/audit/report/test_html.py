import json
import shutil
from itertools import combinations

import pytest
from matplotlib.text import Text
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from renn_tf import RennError, audit
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.report import plots
from renn_tf.cli.main import app
from tests.audit.documents import LEGACY_AUDIT
from tests.audit.report_text import JARGON, extract_visible_text

OFFLINE_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FIND_CLIPPED_ELEMENTS = """width => [...document.querySelectorAll("th, td, p, img, .level")].filter(element =>
    element.getBoundingClientRect().right > width + 0.5 || element.scrollWidth > element.clientWidth + 1
).map(element => element.textContent)"""
# Each caption is unclipped, at least 12 pixels high, and directly under its own image.
CHECK_CAPTIONS = """[...document.querySelectorAll("figcaption")].map(caption => {
    const box = caption.getBoundingClientRect();
    const image = caption.previousElementSibling.getBoundingClientRect();
    return parseFloat(getComputedStyle(caption).fontSize) >= 12 && caption.scrollWidth <= caption.clientWidth
        && box.left == image.left && Math.abs(box.top - image.bottom) < 4 && image.width > 80;
})"""


@pytest.fixture(scope="module")
def report_paths(plain_audit, noise_audit, audited_bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("compare")
    sources = [str(plain_audit[1]), str(noise_audit[1] / "audit.json"), str(LEGACY_AUDIT)]
    assert CliRunner().invoke(app, ["compare", *sources, "--out", str(out)]).exit_code == 0
    return [
        plain_audit[1] / "report.html",
        noise_audit[1] / "report.html",
        out / "compare.html",
        audited_bundle.directory / "report.html",
    ]


@pytest.mark.tools
def test_reports_are_self_contained_responsive_and_escaped(report_paths):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        ).new_page()
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        for path in report_paths:
            page.goto(path.as_uri())
            for media, width in (
                ("screen", 360),
                ("screen", 390),
                ("screen", 810),
                ("screen", 1280),
                ("print", 688),
            ):
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width, "height": 800})  # 688 is A4 within its margins
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert not page.evaluate(FIND_CLIPPED_ELEMENTS, width), (path, width)
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("img").count() >= 4
            assert page.locator("script, img[src=x]").count() == 0
            assert path == report_paths[-1] or "<i>$clothes_{$" in page.inner_text("body")
        page.goto(report_paths[0].as_uri())
        page.emulate_media(media="screen")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate(CHECK_CAPTIONS) == [True] * 8
        assert "<script>document.title='owned'</script> / <b>{{ " in page.text_content(".strip")
        assert {url for url in requested_urls if not url.startswith("data:")} == {
            path.as_uri() for path in report_paths
        }


def test_report_shows_verdict_and_images_before_jargon(report_paths):
    page = report_paths[-1].read_text()
    order = [
        "Do not ship",
        "The person",
        "Next step",
        "What the server reconstructed",
        "A guess with no information",
        "The figures",
    ]
    assert sorted(order, key=page.index) == order
    text = extract_visible_text(page)
    assert not JARGON.search(text[: text.index("What it costs")])


def test_compare_names_least_leaking_model_and_disambiguates_names(tmp_path):
    document = json.loads(LEGACY_AUDIT.read_text())
    document["model"]["d"] = 5
    document["strongest"]["label_accuracy"] |= {"value": 0.3, "low": 0.26, "high": 0.34, "std": 0.4587}
    (tmp_path / "audit.json").write_text(json.dumps(document))
    page = audit.compare([LEGACY_AUDIT, tmp_path], tmp_path).read_text()
    assert (
        "Model 2. lenet_fashion_mnist (d = 5) leaks least" in page and "the answer is partly hidden" in page
    )
    assert "1. lenet_fashion_mnist (d = 3)" in page
    assert '<i style="background: #1f77b4"></i>renn' in page


def test_compare_lists_costs_and_levels_per_model(audited_bundle, tmp_path):
    page = audit.compare([audited_bundle.directory, LEGACY_AUDIT], tmp_path).read_text()
    row = page[
        page.index('id="overview"') : page.index("2. lenet_fashion_mnist", page.index('id="overview"'))
    ]
    model = audited_bundle.result.model
    for title, text in (
        ("The picture", "exposed"),
        ("Accuracy", f"{model.accuracy.value:.1%}"),
        ("Size on the device", f"{model.costs.device_file_bytes / 1000:.1f} kB"),
        ("Traffic per image", f"{(model.costs.request_bytes + model.costs.reply_bytes) / 1000:.1f} kB"),
        ("Round trips", "1"),
    ):
        assert text in row.split(f'data-title="{title}">')[1].split("</td>")[0]


def test_report_omits_rotation_terms_for_plain_model(report_paths):
    text = extract_visible_text(report_paths[0].read_text()).lower()
    assert not [word for word in ("rotat", "phase", "counterpart", "critic", "the key") if word in text]


def test_compare_excludes_invalid_audits_from_ranking(report_paths):
    page = report_paths[2].read_text()
    assert "Model 3. lenet_fashion_mnist leaks least" in page and "leaves out model 1 and 2" in page


def test_plot_tradeoff_separates_labels_of_coincident_points():
    figure = plots.plot_tradeoff([read_audit(LEGACY_AUDIT)] * 12, "gallery_hit_rate")
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in figure.axes[0].texts]
    assert len(boxes) == 12 and not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_report_lists_every_attack_and_evaluation_classifier(report_paths, noise_audit):
    page = report_paths[1].read_text()
    assert "a model's judgment" in page
    assert "0.01 bits</b>" in page
    assert all(
        result["title"].replace("'", "&#39;") in page
        for result in noise_audit[0].document["attacks"].values()
    )


def test_compare_warns_of_different_settings(plain_audit, tmp_path):
    report = plain_audit[0]
    (tmp_path / "audit.json").write_text(json.dumps(report.document | {"effort": "quick"}))
    assert "differ in effort" in audit.compare([report, tmp_path], tmp_path / "page.html").read_text()
    assert "differ in" not in audit.compare([report, report], tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: json.dumps(document)[:500], "damaged"),
        (lambda document: "[]", "damaged"),
        (lambda document: json.dumps({"format_version": 1, "name": "a bundle's manifest"}), "damaged"),
        (lambda document: json.dumps(document).replace('"value": ', '"value": NaN, "was": '), "damaged"),
        (lambda document: json.dumps(document | {"format_version": 3}), "a later release"),
    ],
)
def test_compare_rejects_invalid_audit_file(plain_audit, tmp_path, change, message):
    (tmp_path / "audit.json").write_text(change(plain_audit[0].document))
    with pytest.raises(RennError, match=message):
        audit.compare([plain_audit[0], tmp_path], tmp_path)
    assert not (tmp_path / "compare.html").exists()


def test_compare_requires_two_existing_audits(plain_audit, tmp_path):
    with pytest.raises(RennError, match="at least two"):
        audit.compare([plain_audit[0]], tmp_path)
    with pytest.raises(RennError, match="no audit at"):
        audit.compare([plain_audit[0], tmp_path / "missing"], tmp_path)
