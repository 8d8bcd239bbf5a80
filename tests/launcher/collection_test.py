"""Ranks collect what pytest would, and under the same conditions."""

import pytest

from tests.support.runs import run_disttest

FILES = {
    "library.py": "def check(): raise RuntimeError('a real fault')",
    "conftest.py": """
import pytest

def pytest_collection_modifyitems(items):
    items.append(items.pop())
    for item in items:
        if item.name == "test_quarantined[gloo-w2]":
            item.add_marker(pytest.mark.skip("quarantined"))
        if item.name == "test_known[gloo-w2]":
            item.add_marker(pytest.mark.xfail(strict=True))

def pytest_generate_tests(metafunc):
    if metafunc.cls:
        pytest.skip("this class only")
""",
    "a_test.py": """
import pytest, unittest.mock

@pytest.fixture(scope="module", autouse=True)
def mocked():
    with unittest.mock.patch("library.check"):
        yield

def test_with_the_mock(): pass
def test_still_with_the_mock(): pass
""",
    "b_test.py": """
from library import check

def test_without_the_mock(): check()

class TestSkipped:
    def test_method(self): pass

def test_beside_a_skipped_class(): assert False
def test_quarantined(): assert False
def test_known(): assert False
""",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collection")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    for number in range(12):
        (folder / f"c_{number}_test.py").write_text(f"def test_later_{number}(): pass")
    return run_disttest(cwd=folder)


def test_no_file_is_imported_under_the_fixtures_of_another(run):
    assert "a real fault" in run["test_without_the_mock"].first_line


def test_a_class_that_is_skipped_at_collection_takes_no_other_test_with_it(run):
    assert run["test_beside_a_skipped_class"].outcome == "failed"


def test_a_conftest_can_mark_one_combination(run):
    assert run["test_quarantined"].message == "quarantined"
    assert run["test_known"].outcome == "xfailed"


def test_every_file_after_a_failure_runs(run):
    assert [run[f"test_later_{number}"].outcome for number in range(12)] == ["passed"] * 12


def test_files_with_the_same_node_ids_each_run(tmp_path):
    for name, body in (("root", None), ("a", "assert False"), ("b", "pass")):
        (tmp_path / name).mkdir()
        if body:
            (tmp_path / name / f"{name}_test.py").write_text(f"def test_it(): {body}")
    run = run_disttest("--rootdir=root", "a/a_test.py", "b/b_test.py", cwd=tmp_path)
    assert "1 failed, 1 passed" in run.output


def test_a_node_id_needs_no_combination_and_a_ranks_exit_status_counts(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import os\ndef pytest_sessionfinish(session):\n"
        "    if os.getenv('RANK') == '1': session.exitstatus = 1"
    )
    (tmp_path / "p_test.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_p(n): pass"
    )
    run = run_disttest("p_test.py::test_p[1]", cwd=tmp_path)
    assert run.outcomes == {"test_p[1-gloo-w2]": "error"}
    assert run["test_p"].first_line == "rank 1: ProcessFailure: exited with code 1 during shutdown"
