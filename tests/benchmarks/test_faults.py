from benchmarks import pages
from benchmarks.faults import results


def test_committed_page_matches_results():
    stored = results.read_results(pages.RESULTS / "faults.json")
    assert stored.faults and stored.false_alarms and stored.costs
    assert (pages.DIRECTORY / "faults.md").read_text("utf-8") == results.render_page(stored)
