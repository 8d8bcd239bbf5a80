"""The manual's links to code lead somewhere. Under Bazel, manual_test sees only the pages."""

from tests.support.doc_examples import ALL_PAGES, links


def test_every_linked_file_exists():
    targets = [target for page in ALL_PAGES for target, _ in links(page)]
    assert any(target.suffix == ".py" for target in targets)
    assert [target for target in targets if not target.exists()] == []
