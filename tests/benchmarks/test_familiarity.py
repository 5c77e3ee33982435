from benchmarks import familiarity, new_classes, pages


def test_committed_pages_match_results():
    assert (pages.DIRECTORY / "familiarity.md").read_text("utf-8") == familiarity.render_page()
    assert (pages.DIRECTORY / "new_classes.md").read_text("utf-8") == new_classes.render_page()
