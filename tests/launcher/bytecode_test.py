"""What a run keeps from being compiled again."""

import shutil
import subprocess
import sys

import pytest

from tests.support.runs import PATIENCE, ROOT, run_module, user_environment

DEFINES = """
import collections, dataclasses, sys
from disttest import _bytecode

compiled = []
sys.addaudithook(lambda event, given: event == "compile" and compiled.append(given))
with _bytecode.cached():
    Point = dataclasses.make_dataclass("Point", [(sys.argv[1], int, int(sys.argv[2]))], frozen=True)
    Pair = collections.namedtuple("Pair", sys.argv[1])
_bytecode.save()
print(Point(), Pair(5), "compiled" if compiled else "cached")

compiled.clear()
dataclasses.make_dataclass("Point", [(sys.argv[1], int, 1)], frozen=True)
assert compiled, "a class of the user's was given the cache"
"""


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "disttest").mkdir()
    for name in ("__init__.py", "_bytecode.py"):
        shutil.copyfile(ROOT / "disttest" / name, tmp_path / "disttest" / name)
    return tmp_path / "disttest" / "__pycache__"


def define(cache, field, default, *flags):
    done = subprocess.run(
        [sys.executable, *flags, "-c", DEFINES, field, str(default)],
        cwd=cache.parent.parent,
        env=user_environment(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=""),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_generated_methods_are_compiled_once_and_are_never_stale(cache):
    assert define(cache, "x", 1) == "Point(x=1) Pair(x=5) compiled"
    assert define(cache, "x", 2) == "Point(x=2) Pair(x=5) cached"
    assert define(cache, "y", 3) == "Point(y=3) Pair(y=5) compiled"
    assert define(cache, "x", 1) == "Point(x=1) Pair(x=5) cached"


@pytest.mark.parametrize("kept", [0, 100])
def test_a_file_that_a_crash_has_cut_short_is_replaced(cache, kept):
    define(cache, "x", 1)
    [file] = cache.glob("generated*")
    file.write_bytes(file.read_bytes()[:kept])
    assert define(cache, "x", 1) == "Point(x=1) Pair(x=5) compiled"
    assert define(cache, "x", 1) == "Point(x=1) Pair(x=5) cached"


def test_a_file_that_cannot_be_written_costs_only_time(cache):
    define(cache, "x", 1)
    [file] = cache.glob("generated*")
    file.unlink()
    file.mkdir()
    assert define(cache, "x", 1) == "Point(x=1) Pair(x=5) compiled"
    assert list(cache.glob("generated*")) == [file]


def test_nothing_is_written_where_python_writes_no_bytecode(cache):
    define(cache, "x", 1)
    before = {file: file.read_bytes() for file in cache.iterdir()}
    assert define(cache, "y", 1, "-B") == "Point(y=1) Pair(y=5) compiled"
    assert {file: file.read_bytes() for file in cache.iterdir()} == before


def test_pytest_rewrites_the_asserts_of_the_tests_and_not_those_of_the_package(tmp_path):
    # As pytest does for a package that pip has installed.
    (tmp_path / "installed.py").write_text(
        "import pytest\npytest.register_assert_rewrite('disttest')\n"
    )
    (tmp_path / "own_test.py").write_text(
        "import sys\n"
        "def test():\n"
        "    assert '@pytest_ar' in globals()\n"
        "    assert '@pytest_ar' not in vars(sys.modules['disttest._controller.scheduler'])\n"
    )
    plugins = ("-p", "installed", "-p", "disttest._plugin")
    run = run_module("pytest", *plugins, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1})
    assert run.outcomes == {"test": "passed"}, run.output
