import json

from benchmarks import compression, pages, pretrained_page


def test_committed_pages_match_results():
    assert (pages.DIRECTORY / "pretrained.md").read_text("utf-8") == pretrained_page.render_page()
    result = json.loads(compression.RESULT.read_text("utf-8"))
    assert (pages.DIRECTORY / "compression.md").read_text("utf-8") == compression.render_page(result)
