"""How the command imports test files that share a name, or lie beside a name that is taken."""

import pytest

from tests.support.runs import run_disttest

UNIT_TEST = """
import multiprocessing, os, pickle, sched, sys
import pytest
import conftest, helper, shadowed, shared, wrappers.installed

HERE = os.path.basename(os.path.dirname(__file__))
assert sched.scheduler and helper.WHERE == conftest.WHERE == HERE

class Token: pass

def test_imports(where):
    import helper as again, late
    assert again is helper and where == late.WHERE == HERE
    assert type(pickle.loads(pickle.dumps(Token()))) is Token

def test_who_wins():
    assert shadowed.WHERE == "sibling"
    assert wrappers.installed.WHERE == "installed"
    assert shared.WHERE == pytest.importorskip("project").WHERE == "checkout"

@pytest.mark.distributed(world_size=1)
def test_a_spawned_child():
    code = "__import__('helper').WHERE, hasattr(__import__('sched'), 'scheduler')"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, [code]) == (HERE, True)

def test_rewritten():
    assert helper.WHERE == "nowhere"
"""
IN_A_PACKAGE = """
from . import WHERE

def test_package():
    from tests.helper import WHERE as late
    assert f"/{WHERE}/tests/" in __file__ and late == WHERE
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    installed = "WHERE = 'installed'"
    wrapper = "from installed import WHERE"
    files = {"installed.py": installed, "shadowed.py": installed, "wrappers/installed.py": wrapper}
    files["site_packages.py"] = f"import sys; sys.path.append('{root}/site-packages')"
    write(root / "site", files)
    write(root / "site-packages", {"project.py": installed})
    write(root / "site", {"shared.py": installed})
    checkout = "WHERE = 'checkout'"
    write(root, {"conftest.py": "", "project.py": checkout, "shared.py": checkout})
    for name in "ab":
        where = f"WHERE = {name!r}\n"
        fixture = "import pytest\n@pytest.fixture\ndef where(): return WHERE\n"
        files = {
            "unit_test.py": UNIT_TEST,
            "conftest.py": where + fixture,
            "helper.py": where,
            "late.py": where,
            "sched.py": "",
            "installed.py": "WHERE = 'sibling'",
            "shadowed.py": "WHERE = 'sibling'",
        }
        write(root / name, files)
        files = {"__init__.py": where, "helper.py": where, "unit_test.py": IN_A_PACKAGE}
        write(root / "packages" / name / "tests", files)
    # Two world sizes make the run return to the first folder after the last.
    arguments = ["a", "b", "packages", "--world-size=1,2", "-v", "-psite_packages"]
    variables = {"PYTHONPATH": root / "site", "TEST_WORKSPACE": "", "PYTHONSAFEPATH": 1}
    return run_disttest(*arguments, cwd=root, env=variables)


@pytest.mark.parametrize("folder", "ab")
@pytest.mark.parametrize(
    "test",
    [
        "{}/unit_test.py::test_imports[gloo-w1]",
        "{}/unit_test.py::test_imports[gloo-w2]",
        "{}/unit_test.py::test_who_wins[gloo-w2]",
        "{}/unit_test.py::test_a_spawned_child[gloo-w1]",
        "packages/{}/tests/unit_test.py::test_package[gloo-w2]",
    ],
)
def test_each_folder_gets_its_own_modules_and_hides_no_others(run, folder, test):
    assert f"{test.format(folder)} PASSED" in run.output, run.output


def test_assertions_are_still_rewritten(run):
    assert "assert 'a' == 'nowhere'" in run.output and "assert 'b' == 'nowhere'" in run.output
