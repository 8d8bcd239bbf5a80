"""Installed libraries are imported once for each rank, and behave as in a new process."""

import shutil
from pathlib import Path

import pytest

from tests.support.libraries import Site
from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "libraries.py"
RANKS = 2
SLOW = "import time; time.sleep(0.05)\n"  # A rank tells only of libraries that take a while.
CONFTEST = """
import os, sys, pytest, unittest.mock

os.environ["CONFIGURED"] = "from the conftest"
sys.modules["optional"] = unittest.mock.Mock()
pytest.register_assert_rewrite("rewritten")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.install(
        plain="import atexit\natexit.register(lambda: open(f'exit-{_os.getpid()}', 'w').close())",
        plain__part="import plain as PARENT",
        plain__late="VALUE = _os.environ.get('LATE')",
        by_rank="RANK = int(_os.environ.get('RANK', 0))",
        configured="VALUE = _os.getenv('CONFIGURED')",
        per_process="VALUE = _os.environ['PER_PROCESS']",
        tracker="import uuid; RUN = uuid.uuid4().hex",
        draws="""
            import copy, numpy, random, torch
            AT_IMPORT = random.random(), numpy.random.rand(), torch.rand(()).item()
            UNSEEDED = random.Random(), numpy.random.default_rng()
            SEEDED = random.Random(1), numpy.random.default_rng(1), copy.copy(random.Random(1))
        """,
        asks_for_rank=SLOW
        + "import torch.distributed as d; RANK = d.is_initialized() and d.get_rank()",
        copies_variables="ALL = dict(_os.environ)",
        sets_variable="_os.environ['SET_BY_LIBRARY'] = 'yes'",
        starts_thread="""
            import threading
            THREAD = threading.Thread(target=threading.Event().wait, daemon=True)
            THREAD.start()
        """,
        starts_cuda="""
            import contextlib, torch
            with contextlib.suppress(Exception):
                torch.cuda.init()
            PID = _os.getpid()
        """,
        uses_own_module="import own_module",
        uses_stub="try: import optional\nexcept ImportError: optional = None",
        shadowed="WHOSE = 'installed'",
        rewritten="def same(a, b): assert a == b",
        lazy=SLOW + "import warnings; warnings.warn('old'); NAME = __name__",
        switched=SLOW + "MODE = _os.getenv('SWITCH')",
    )
    site.write(conftest=CONFTEST, shadowed='WHOSE = "the project\'s"')
    site.write_counted("own_module", "PID = _os.getpid()")
    shutil.copy(SCENARIO, site.project / "libraries_test.py")
    return site


@pytest.fixture(scope="module")
def run(site):
    # On three ranks, two have the same hash seed, and so come from the same zygote.
    variables = {**site.variables, "PYTHONHASHSEED": ""}
    return run_disttest("--world-size=3", cwd=site.project, env=variables)


def test_every_expectation_in_the_scenario_holds(run):
    others = {name: case for name, case in run.cases.items() if case.outcome != "passed"}
    assert list(others) == [f"test_fails[{number}-gloo-w3]" for number in range(3)], run.output
    assert all("KeyError" in case.first_line for case in others.values())
    assert len(run.cases) == 9


def test_the_users_modules_are_imported_in_each_rank(run, site):
    assert site.imports["own_module"] > RANKS * 5


def test_a_rank_runs_the_exit_handlers_of_a_library_that_it_has_inherited(run, site):
    assert len(list(site.project.glob("exit-*"))) > RANKS * 5


def test_a_private_generator_never_repeats_its_draws(run, site):
    draws = [path.read_text().split() for path in site.project.glob("draws-*")]
    assert len(draws) == 3 * 2
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [6, 6, 1, 1, 1]


def test_failures_cost_no_further_import(tmp_path):
    site = Site(tmp_path)
    site.install(
        plain="",
        configured="VALUE = _os.getenv('CONFIGURED')",
        by_rank="RANK = int(_os.environ['RANK'])",
        by_port="PORT = _os.environ['MASTER_PORT']",
        lazy=SLOW,
    )
    site.write(
        conftest="""
            import os
            os.environ.update(CONFIGURED="yes", MASTER_ADDR="localhost")
            import configured
        """,
        failing_test="""
            import os, by_port, by_rank, configured, plain, pytest

            @pytest.mark.parametrize("number", range(6))
            def test_fails(world, number):
                import lazy
                assert (by_rank.RANK, configured.VALUE) == (world.rank, "yes")
                assert by_port.PORT == os.environ["MASTER_PORT"]
                raise KeyError
        """,
    )
    run = run_disttest(cwd=site.project, env={**site.variables, "PYTHONHASHSEED": ""})
    assert ["KeyError" in case.first_line for case in run.cases.values()] == [True] * 6, run.output
    # The controller, and a holder for each rank. Only the first gang imports `lazy` for itself.
    expected = dict.fromkeys(("plain", "configured", "by_port", "by_rank"), 1 + RANKS)
    assert site.imports == {**expected, "lazy": 2 * RANKS}


def test_what_a_rank_did_with_an_unsuitable_library_does_not_count(tmp_path):
    site = Site(tmp_path)
    mode = "MODE = _os.getenv('MODE')"
    site.install(
        first=SLOW + mode,
        second=SLOW,
        on_last_rank=mode,
        warns="import warnings; warnings.warn('old', DeprecationWarning)",
    )
    site.write(
        mode_test="""
            import os, pytest, warnings

            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.filterwarnings("ignore", module="warns$")
                import warns

            def test_teaches_the_holders():
                import first, second
                raise KeyError

            @pytest.mark.distributed(phases=[2, 2])
            def test_first_phase(world):
                if world.phase == 0:
                    import second
                    os.environ["MODE"] = "set"
                    import first
                    assert first.MODE is None
        """,
        dry_test="""
            import os, pytest

            if os.environ["RANK"] == "5":
                os.environ["MODE"] = "set"
            import on_last_rank

            @pytest.mark.distributed(backend="dry_run", world_size=6)
            def test_last_rank():
                assert on_last_rank.MODE is None
        """,
    )
    run = run_disttest("mode_test.py", "dry_test.py", cwd=site.project, env=site.variables)
    assert "KeyError" in run["test_teaches_the_holders"].first_line, run.output
    assert "assert 'set' is None" in run["test_first_phase"].text, run.output
    assert run["test_last_rank"].first_line.startswith("rank 5: AssertionError"), run.output


def test_a_further_run_that_starts_over_finds_no_checkpoint_of_its_first_try(tmp_path):
    site = Site(tmp_path)
    site.install(first=SLOW + "MODE = _os.getenv('MODE')", second=SLOW)
    site.write(
        train_test="""
            import disttest, os, pytest

            @pytest.mark.distributed(same_as_one_rank=True)
            def test_train(world):
                if world.size == 1:
                    with open("runs", "a") as runs:
                        print(os.listdir(world.tmp_path), file=runs)
                    (world.tmp_path / "last.pt").touch()
                    import second
                    os.environ["MODE"] = "set"
                import first, second
                disttest.track(loss=1.0)
        """
    )
    run = run_disttest("train_test.py", cwd=site.project, env=site.variables)
    assert run["test_train"].outcome == "passed", run.output
    assert set((site.project / "runs").read_text().splitlines()) == {"[]"}


def test_a_process_that_holds_libraries_does_not_hide_a_deadlock_on_a_store(tmp_path):
    site = Site(tmp_path)
    site.install(plain="", by_rank="RANK = int(_os.environ['RANK'])")
    site.write(
        key_test="""
            import by_rank, plain, torch.distributed as dist

            def test_key(world):
                assert "holder" not in open("/proc/self/comm").read()
                if world.rank == 0:
                    dist.distributed_c10d._get_default_store().wait(["never"])
        """
    )
    run = run_disttest("--case-timeout=60", cwd=site.project, env=site.variables)
    assert run["test_key"].first_line.startswith("rank 1: Deadlock"), run.output


def test_each_rank_of_a_dry_run_gets_libraries_that_know_it(tmp_path):
    site = Site(tmp_path)
    site.install(
        plain="",
        # As Lightning does: a second run of this code would keep the first one's answer.
        by_rank="import plain\nplain.RANK = getattr(plain, 'RANK', int(_os.environ['RANK']))",
        per_process="VALUE = _os.environ['PER_PROCESS']",
    )
    site.write(
        ranks_test="""
            import os
            os.environ["PER_PROCESS"] = str(os.getpid())
            import by_rank, per_process, plain

            def test_rank(world):
                assert (plain.RANK, per_process.VALUE) == (world.rank, str(os.getpid()))
        """
    )
    options = ("--backend=dry_run,gloo", "--world-size=6")
    run = run_disttest(*options, cwd=site.project, env=site.variables)
    assert list(run.outcomes.values()) == ["passed"] * 2, run.output
