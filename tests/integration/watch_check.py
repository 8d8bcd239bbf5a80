"""The slower checks of `--watch`."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.libraries import Site
from tests.support.runs import user_environment
from tests.support.watching import Watch

RERUNS = 40
SETTLED_AFTER = 20
MOST_BYTES_PER_RERUN = 11_000


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_memory_and_descriptors_are_flat(site):
    def usage():
        # The supervisor, the server, a zygote and a holder of each. Others may not be reaped yet.
        family = [each for each in watch.family() if each.status() != psutil.STATUS_ZOMBIE]
        return [(each.num_fds(), each.num_threads(), each.memory_info().rss) for each in family]

    site.install(library="")
    source = "import library\ndef test_{0}(): assert {0} % 10"
    site.write(one_test=source.format(1))
    with Watch(site.project, "-q", "--world-size=1", env=site.variables) as watch:
        watch.read_to()
        for number in range(1, RERUNS + 1):
            site.write(one_test=source.format(number))
            assert ("1 passed" if number % 10 else "1 failed") in watch.read_to()
            if number == SETTLED_AFTER:
                early = usage()
        late = usage()
        assert len(early) == len(late) == 5
        for (*counts, memory), (*later_counts, later_memory) in zip(early, late, strict=True):
            assert later_counts == counts
            assert later_memory - memory < MOST_BYTES_PER_RERUN * (RERUNS - SETTLED_AFTER)
        watch.assert_ends_and_leaves_nothing(signal.SIGTERM)


def test_a_held_library_never_decides_a_verdict(site):
    site.install(
        configured="MODE = _os.getenv('MODE')",
        by_rank="import helper\nRANK = int(_os.getenv('RANK', 0))",
        configured__later="assert 'LATER' not in _os.environ, 'LATER was set first'",
        helper="",
        patches="import torch\ntorch.patched = True",
    )
    tests = """
        import by_rank, configured, torch
        {}
        def test_mode(world):
            assert (configured.MODE, by_rank.RANK) == ({!r}, world.rank)
            assert torch.patched
    """
    site.write(one_test=tests.format("import patches", None))
    with Watch(site.project, "-q", env=site.variables) as watch:
        assert "1 passed" in watch.read_to()
        site.write(one_test=tests.format("import patches ", None))
        assert "1 passed" in watch.read_to()

        site.write(conftest="from os import environ as variables\nvariables['MODE'] = 'fast'")
        output = watch.read_to()
        assert "is imported after MODE is set" in output
        assert "('fast', 0) == (None, 0)" in output and " passed" not in output

        site.write(one_test=tests.format("import patches", "fast"))
        assert "1 passed" in watch.read_to()
        helper_imports = site.imports["helper"]
        site.write(one_test=tests.format("import patches ", "fast"))
        assert "1 passed" in watch.read_to()
        assert site.imports["helper"] == helper_imports

        later = "import patches, os\n        {}\n        from configured import later\n        {}"
        setting = "os.environ['LATER'] = 'set'"
        site.write(one_test=tests.format(later.format("", setting), "fast"))
        assert "1 passed" in watch.read_to()
        site.write(one_test=tests.format(later.format(setting, ""), "fast"))
        assert "LATER was set first" in watch.read_to()

        site.write(one_test=tests.format("import patches", "fast"))
        assert "1 passed" in watch.read_to()
        site.write(one_test=tests.format("", "fast"))
        output = watch.read_to()
        assert "no longer imports patches" in output
        assert "has no attribute 'patched'" in output
        assert "the run did not pass" in output
        watch.assert_ends_and_leaves_nothing(signal.SIGKILL)


def test_what_is_no_longer_imported_is_dropped_and_no_run_repeats_for_ever(site):
    slow = "import time, torch; time.sleep(0.05)\n"
    state = site.project / "state.txt"
    state.write_text("")
    site.install(
        lib=f"import pathlib; state = pathlib.Path({str(state)!r})\n"
        "state.write_text(state.read_text() + 'x')",
        lib__patch="import torch; torch.by_submodule = True",
        late=slow + "torch.by_late = True",
        other=slow,
    )
    tests = """
        import lib, pytest, torch
        {}
        def test_late():
            if {}:
                import late
            import other
            print("patches:", hasattr(torch, "by_submodule"), hasattr(torch, "by_late"))

        @pytest.mark.distributed(fresh=True)
        def test_on_new_ranks(): pass
    """

    def last_seen(submodule, late):
        site.write(one_test=tests.format(submodule, late))
        return watch.read_to().rpartition("patches: ")[2].partition("\n")[0]

    site.write(one_test=tests.format("", True))
    with Watch(site.project, "-q", "-s", env=site.variables) as watch:
        assert watch.read_to().count("2 passed") == 1
        assert last_seen("import lib.patch", True) == "True True"
        assert last_seen("import lib.patch", False) == "True False"
        assert last_seen("", False) == "False False"


def test_it_spares_a_child_that_the_shell_has_left_it(site):
    site.write(one_test="def test_one(): pass")
    shell = subprocess.Popen(
        ["bash", "-c", 'exec "$0" -m disttest --watch -q > >(cat)', sys.executable],
        cwd=site.project,
        env=user_environment(),
        stdout=subprocess.PIPE,
        text=True,
    )
    with shell:
        try:
            assert any("the run passed" in line for line in shell.stdout)
        finally:
            shell.terminate()


def test_it_outlives_whatever_is_wrong_with_the_project(site):
    site.write(one_test="import slow\ndef test_one(): assert slow.VALUE == 1", slow="VALUE = (")
    settings = site.project / "pytest.ini"
    with Watch(site.project, "-q", "-s", "--preload=slow", env=site.variables) as watch:
        assert "cannot preload slow" in watch.read_to()
        site.write(slow="VALUE = 1")
        assert "1 passed" in watch.read_to()

        site.write(slow="VALUE = 2")
        output = watch.read_to()
        assert "slow.py changed, and bears on what is kept imported" in output
        assert "assert 2 == 1" in output

        settings.write_text("[pytest\n")
        assert "the tests could not be started" in watch.read_to()
        settings.write_text("[pytest]\naddopts = -k nothing\n")
        assert "1 deselected" in watch.read_to()

        site.write(conftest="import os\nos._exit(0)")
        assert "without a result" in watch.read_to()
        stuck = "import signal as s, time\ns.pthread_sigmask(s.SIG_BLOCK, s.valid_signals())\n"
        site.write(conftest=stuck + "print('deaf', flush=True)\ntime.sleep(1000)")
        watch.read_to("deaf")
        (site.project / "conftest.py").unlink()
        assert "1 deselected" in watch.read_to()
        watch.assert_ends_and_leaves_nothing(signal.SIGINT)


def test_what_counts_as_a_change(site, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "far.py").write_text("VALUE = 1")
    (site.project / "settings.yaml").write_text("1")
    (site.project / "metrics.json").write_text("")
    site.write(
        one_test=f"""
            import os, pathlib, sys, time

            def test_one(world, tmp_path):
                sys.path += [{str(elsewhere)!r}, str(tmp_path)]
                (tmp_path / "generated.py").touch()
                import far, generated
                pathlib.Path(f"{{time.time()}}.json").touch()
                os.system("date +%N > metrics.json")  # A write that Python does not see.
                assert far.VALUE == int(pathlib.Path("settings.yaml").read_text())
        """
    )
    with Watch(site.project, "-q", "--world-size=1", env=site.variables) as watch:
        output = watch.read_to()
        assert "the tests seem to write metrics.json" in output and "1 passed" in output

        (elsewhere / "far.py").write_text("VALUE = 2")
        output = watch.read_to()
        assert output.startswith(f"disttest: {elsewhere}/far.py changed") and "1 failed" in output

        (site.project / "settings.yaml").write_text("2")
        assert "1 passed" in watch.read_to()

        (tmp_path / "new" / "deep").mkdir(parents=True)
        (tmp_path / "new" / "deep" / "two_test.py").write_text("def test_two(): pass")
        (tmp_path / "new").rename(site.project / "new")
        assert "2 passed" in watch.read_to()
        (site.project / "new" / "deep" / "two_test.py").write_text("def test_two(): assert 0")
        assert "1 failed, 1 passed" in watch.read_to()
