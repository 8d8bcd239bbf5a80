"""Bad input gets one clear message and a non-zero exit."""

import pytest

from tests.support.runs import run_disttest

PASSING = "def test_one(): pass\ndef test_two(): pass\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--world-size", "0"], "--world-size must be a whole number from 1 to 256, not '0'"),
        (["--world-size=100000"], "from 1 to 256"),
        (["--world-size=2,,3"], "from 1 to 256"),
        (["--world-size=two"], "not 'two'"),
        (["--world-size"], "--world-size needs a value"),
        (["--case-timeout=nan"], "seconds above 0"),
        (["--backend=gloo,"], "has an empty name"),
        (["--accept=yes"], "takes no value"),
        (["--preload=a/b.py"], "must name modules"),
        (["--backend=glue"], "unknown backend 'glue'. This torch has gloo"),
        (["--backend=mpi"], "backend mpi is not built into torch"),
        (["missing_test.py"], "file or directory not found: missing_test.py"),
        (["--wrold-size=2"], "unknown option --wrold-size=2"),
        (["--world_size", "3"], "Did you mean --world-size?"),
        (["--case_timeout=3"], "Did you mean --case-timeout?"),
        (["--preload=absent"], "cannot preload absent: ModuleNotFoundError"),
        (["--preload=starts_cuda"], "cannot preload starts_cuda: it starts CUDA"),
        (["--preload=reads_rank"], "cannot preload reads_rank: reads_rank reads RANK"),
        (["--preload=starts_thread"], "cannot preload starts_thread: it starts a thread"),
        (["--watch", "--join-job"], "--watch works on one host only"),
    ],
)
def test_bad_arguments_are_usage_errors(tmp_path, arguments, says):
    (tmp_path / "fine_test.py").write_text(PASSING)
    (tmp_path / "starts_cuda.py").write_text("import torch\ntorch.zeros(1, device='cuda')\n")
    (tmp_path / "reads_rank.py").write_text("import os\nRANK = os.getenv('RANK', '0')\n")
    (tmp_path / "starts_thread.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    )
    run = run_disttest("fine_test.py", *arguments, cwd=tmp_path)
    assert run.output.count(says) == 1, run.output
    assert "Traceback" not in run.output
    assert (run.code, run.cases) == (4, {})


def test_errors_at_import_are_shown_once_each(tmp_path):
    (tmp_path / "broken_test.py").write_text("import no_such_module\n")
    (tmp_path / "eager_test.py").write_text("import torch\ntorch.distributed.get_rank()\n")
    run = run_disttest(cwd=tmp_path)
    assert run.code == 2
    assert run.output.count("E   ModuleNotFoundError") == 1
    assert "Move the call into a test, a fixture or setUp" in run["eager_test"].first_line


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.abort()"])
def test_a_file_that_ends_the_process_at_import_is_no_pass(tmp_path, ending):
    (tmp_path / "fatal_test.py").write_text(f"import os\n{ending}\n")
    variables = {"XML_OUTPUT_FILE": tmp_path / "x", "TEST_PREMATURE_EXIT_FILE": tmp_path / "early"}
    run = run_disttest(cwd=tmp_path, env=variables)
    assert run.code == 3
    assert "without a result" in run["session"].message
    assert (tmp_path / "early").exists()


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    on_rank_1 = "import os, pytest\nif os.environ['RANK'] == '1':\n    {}\n" + PASSING
    for name, text in {
        "a_extra": on_rank_1.format("def test_more(): pass"),
        "b_fine": PASSING,
        "c_raises": on_rank_1.format("raise OSError('no data')"),
        "d_dies": on_rank_1.format("os._exit(0)"),
        "e_skips": on_rank_1.format("pytest.skip('no', allow_module_level=True)"),
        "f_fine": PASSING,
    }.items():
        (folder / f"{name}_test.py").write_text(text.replace("def test_", f"def test_{name[0]}_"))
    return run_disttest(cwd=folder)


@pytest.mark.parametrize(
    ("file", "says"),
    [
        ("a", "collected different tests from a_extra_test.py: it also has test_a_more"),
        ("c", "no data"),
        ("d", "exited with code 0 during the import of d_dies_test.py"),
        ("e", "skipped (no), but rank 0 did not"),
    ],
)
def test_a_file_that_differs_between_ranks_fails_its_own_tests(imports, file, says):
    first, second = imports[f"test_{file}_one"], imports[f"test_{file}_two"]
    assert (first.outcome, second.outcome) == ("error", "error")
    assert first.first_line.startswith("rank 1: ")
    assert says in first.first_line
    assert f"::test_{file}_one" in second.text.splitlines()[1]


def test_the_other_files_still_run(imports):
    passed = [name[:6] for name, outcome in imports.outcomes.items() if outcome == "passed"]
    assert passed == ["test_b", "test_b", "test_f", "test_f"]


def test_ranks_that_die_at_start_up_fail_every_test(tmp_path):
    (tmp_path / "conftest.py").write_text("import os\nif os.getenv('RANK') == '1': os._exit(0)\n")
    (tmp_path / "fine_test.py").write_text(
        PASSING + "import pytest\n@pytest.mark.xfail\ndef test_three(): pass\n"
    )
    run = run_disttest(cwd=tmp_path)
    assert list(run.outcomes.values()) == ["error"] * 3
    assert run["test_one"].first_line.startswith("rank 1: ProcessFailure at conftest.py:2")
    assert "during start-up" in run["test_one"].first_line


@pytest.mark.parametrize(
    ("backend", "header", "statement", "first_line"),
    [
        ("gloo", "if True", "int('')", "rank 1: ValueError at conftest.py:3"),
        ("dry_run", "def pytest_configure()", "int('')", "rank 1: ValueError at conftest.py:3"),
        ("gloo", "def pytest_configure()", "raise pytest.UsageError", "rank 1: UsageError at conf"),
        ("dry_run", "def pytest_configure()", "pytest.xfail()", "rank 1: ProcessFailure"),
    ],
)
def test_a_conftest_that_raises_in_one_rank(tmp_path, backend, header, statement, first_line):
    (tmp_path / "conftest.py").write_text(
        f"import os, pytest\n{header}:\n    if os.getenv('RANK') == '1': {statement}\n"
    )
    (tmp_path / "fine_test.py").write_text(PASSING)
    run = run_disttest(f"--backend={backend}", cwd=tmp_path)
    assert run.code == 1
    for case in run["test_one"], run["test_two"]:
        assert case.first_line.startswith(first_line), case.text
        assert "Consequences" not in case.text and "importlib" not in case.text


def test_the_end_of_a_healthy_gang_is_judged_too(tmp_path):
    (tmp_path / "end_test.py").write_text(
        """
import atexit, os, time, pytest, torch.distributed as dist

@pytest.fixture(scope="session")
def fails_at_the_end():
    yield
    assert os.environ["RANK"] != "1"

def test_wide_fixture(fails_at_the_end): pass
def test_last_with_it(): pass

@pytest.mark.distributed(fresh=True)
def test_crash_at_exit(world):
    if world.rank == 1:
        atexit.register(os.abort)

@pytest.mark.distributed(fresh=True, timeout=60)
def test_stall_in_destroy(world):
    if world.rank == 1:
        dist.destroy_process_group = lambda: time.sleep(3600)
"""
    )
    run = run_disttest("--case-timeout=10", cwd=tmp_path)
    assert run["test_wide_fixture"].outcome == "passed"
    assert run["test_last_with_it"].first_line.startswith("rank 1: AssertionError")
    assert "SIGABRT during shutdown" in run["test_crash_at_exit"].first_line
    assert run["test_stall_in_destroy"].first_line.startswith("rank 1: OperationTimeout")
    assert "shutdown passed its timeout" in run["test_stall_in_destroy"].first_line


def test_a_plugin_that_fails_a_report_on_one_rank_fails_the_test(tmp_path):
    (tmp_path / "conftest.py").write_text(
        """
import os, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.when == "call" and os.getenv("RANK") == "1":
        report.outcome, report.longrepr = "failed", "a soft assertion failed"
    return report
"""
    )
    (tmp_path / "fine_test.py").write_text(PASSING)
    run = run_disttest(cwd=tmp_path)
    assert run["test_one"].first_line == "rank 1: Failed: a soft assertion failed"
