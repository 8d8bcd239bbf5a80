"""What ranks are given, and when a gang is kept or replaced."""

from pathlib import Path

import pytest

from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "gangs.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gangs").resolve()
    (folder / "heavy.py").write_text("import os\nIMPORTED_BY = os.getpid()\n")
    (folder / ("x" * 200)).mkdir()
    return folder


@pytest.fixture(scope="module")
def run(folder):
    variables = {
        "EVENTS": folder,
        "TEST_TMPDIR": folder / ("x" * 200),
        "XML_OUTPUT_FILE": folder / "test.xml",
        "PYTHONPATH": folder,
        "ON_PURPOSE": "kept",
        "RANK": "7",
        "WORLD_SIZE": "8",
        "MASTER_ADDR": "stale",
        "TORCHELASTIC_RUN_ID": "stale",
    }
    arguments = ("--world-size", "2", "--seed=7", "--preload", "heavy", "--colour=deep blue")
    return run_disttest(SCENARIO, *arguments, env=variables)


def pid(run, test):
    return run[test].properties["pid"]


def test_every_expectation_in_the_scenario_holds(run):
    others = {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert others == {"test_unsuited[gloo-w2]": "skipped"}, run.output
    assert len(run.cases) == 22
    assert run.code == 0
    assert "seed 7" in run.output


def test_a_test_that_the_options_do_not_suit_is_skipped_with_the_reason(run):
    assert run["test_unsuited"].message == "needs world size 5, not 2"


def test_a_gang_and_its_wide_fixtures_live_across_tests(run, folder):
    assert pid(run, "test_first") == pid(run, "test_second") == pid(run, "test_variables")
    assert [path.read_text() for path in folder.glob("wide-*")] == ["up down "] * 2


def test_a_fresh_test_shares_its_ranks_with_neither_neighbour(run):
    tests = ("test_new_group_after_that", "test_fresh", "test_after_fresh")
    assert len({pid(run, test) for test in tests}) == 3


def test_each_phase_runs_at_its_own_world_size(run, folder):
    ran = sorted(path.name.removeprefix("phase-") for path in folder.glob("phase-*"))
    assert ran == ["0-0", "0-1", "1-0", "1-1", "1-2", "2-0"]


def test_a_single_process_test_runs_once_under_its_plain_name(run, folder):
    assert "test_single_process" in run.cases
    assert (folder / "single").read_text() == "once"


def test_no_temporary_file_is_left(run, folder):
    assert list((folder / ("x" * 200)).iterdir()) == []


MARKED = """
import os, pytest

@pytest.fixture(autouse=True)
def record(record_property, world):
    record_property("seen", f"{world.size} {os.getpid()}")

@pytest.mark.parametrize("n", range(3))
def test_plain(n): pass

@pytest.mark.distributed(world_size=[1, 3])
def test_sizes(): pass

@pytest.mark.distributed(min_world_size=3)
def test_least(): pass

@pytest.mark.distributed(backend="nccl")
def test_gpu(): pass

@pytest.mark.distributed(backend="cpu:gloo")
def test_pair(): pass

@pytest.mark.distributed(worldsize=2)
def test_misspelt(): pass

@pytest.mark.distributed(world_size=0)
def test_empty_world(): pass
"""


def test_without_options_the_marker_chooses(tmp_path):
    (tmp_path / "marked_test.py").write_text(MARKED)
    run = run_disttest("--recycle-after=2", cwd=tmp_path, env={"DISTTEST_GPUS": ""})
    assert run.outcomes == {
        **{f"test_plain[{n}-gloo-w2]": "passed" for n in range(3)},
        "test_sizes[gloo-w1]": "passed",
        "test_sizes[gloo-w3]": "passed",
        "test_least[gloo-w3]": "passed",
        "test_gpu[nccl-w2]": "skipped",
        "test_pair[cpu:gloo-w2]": "passed",
        "test_misspelt[gloo-w2]": "error",
        "test_empty_world[gloo-w2]": "error",
    }, run.output
    assert run["test_sizes[gloo-w3]"].properties["seen"].startswith("3 ")
    assert "needs a GPU" in run["test_gpu"].message
    assert "no argument 'worldsize'; it takes world_size" in run["test_misspelt"].text
    assert "from 1 to 256" in run["test_empty_world"].text
    first, second, third = (run[f"test_plain[{n}-gloo-w2]"].properties["seen"] for n in range(3))
    assert first == second != third


def test_with_options_every_combination_is_reported(tmp_path):
    (tmp_path / "marked_test.py").write_text(MARKED)
    sizes = ("--world-size=2,3", "--world-size", "3", "--backend=gloo")
    run = run_disttest(*sizes, "-k", "test_sizes or test_least or test_gpu", cwd=tmp_path)
    assert run.outcomes == {
        "test_sizes[gloo-w2]": "skipped",
        "test_least[gloo-w2]": "skipped",
        "test_gpu[gloo-w2]": "skipped",
        "test_sizes[gloo-w3]": "passed",
        "test_least[gloo-w3]": "passed",
        "test_gpu[gloo-w3]": "skipped",
    }
    assert run["test_gpu[gloo-w3]"].message == "needs backend nccl, not gloo"


def test_a_world_size_that_no_target_has_is_an_error(tmp_path):
    (tmp_path / "marked_test.py").write_text(MARKED)
    run = run_disttest("--world-size=2", "--target-world-sizes=2,4", "-k", "sizes", cwd=tmp_path)
    assert run["test_sizes"].outcome == "error"
    assert "Add 1 to `world_sizes`" in run["test_sizes"].text


@pytest.mark.parametrize(("option", "marker"), [("GLOO", "gloo"), ("gloo", "Gloo")])
def test_a_backends_name_means_the_same_in_any_letter_case(tmp_path, option, marker):
    (tmp_path / "named_test.py").write_text(
        f"import pytest\n@pytest.mark.distributed(backend=[{marker!r}, 'GLOO'])\n"
        "def test_runs(world): assert world.backend != 'gloo'\n"
    )
    run = run_disttest(f"--backend={option},gloO", cwd=tmp_path)
    assert run.outcomes == {"test_runs[gloo-w2]": "failed"}


def test_after_a_failure_in_a_large_file_ranks_collect_little_and_miss_nothing(tmp_path):
    (tmp_path / "large_test.py").write_text(
        """
import pytest

@pytest.mark.parametrize("n", range(400))
def test_many(n, request, record_property):
    record_property("collected", len(request.session.items))
    assert n not in (3, 5)

class TestLast:
    @pytest.mark.parametrize("text", ["a::b[c]"])
    def test_last(self, text): assert False
    def test_after_it(self): pass
"""
    )
    run = run_disttest(cwd=tmp_path)
    assert "3 failed, 399 passed" in run.output
    collected = [run[f"test_many[{n}-gloo-w2]"].properties["collected"] for n in (0, 4, 6, 399)]
    assert collected == ["402", "64", "64", "402"]
