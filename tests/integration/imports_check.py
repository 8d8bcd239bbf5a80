"""Shared imports with the real frameworks, with coverage, and under plain pytest."""

import json
import re

import pytest

from tests.support.libraries import Site
from tests.support.runs import run_disttest, run_module

FRAMEWORKS = """
import os, pytest, torch, accelerate, huggingface_hub.constants, lightning_fabric, transformers
from lightning_fabric.utilities.rank_zero import rank_zero_only

@pytest.mark.parametrize("number", range(2))
def test_fails(number):
    raise KeyError(transformers.GPT2Model)

def test_after_the_failures(world):
    from disttest._platform.imports.inherited import INHERITED

    held = {name for each in INHERITED.held for name in (each.order.module, *each.looked_for)}
    assert {"transformers", "lightning_fabric", "accelerate"} <= held
    assert "transformers.models.gpt2.modeling_gpt2" in held
    assert rank_zero_only.rank == world.rank
    assert accelerate.Accelerator(cpu=True).process_index == world.rank
    assert huggingface_hub.constants.HF_HOME == "/from/the/conftest"
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    assert transformers.GPT2Model(config)(torch.ones(1, 2).long())[0].shape == (1, 2, 8)
"""
DURATIONS = """
def pytest_terminal_summary(terminalreporter):
    for report in (*terminalreporter.stats["failed"], *terminalreporter.stats["passed"]):
        terminalreporter.write_line(f"call took {report.duration}")
"""
THREE_FAILURES = """
import pytest
{}

@pytest.mark.parametrize("number", range(3))
def test_fails(world, number):
    {}
    raise KeyError
"""


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def assert_fail_as_written(run):
    assert ["KeyError" in case.first_line for case in run.cases.values()] == [True] * 3, run.output


def test_the_frameworks_are_held_and_know_their_rank(site):
    site.write(conftest="import os\nos.environ['HF_HOME'] = '/from/the/conftest'")
    site.write(frameworks_test=FRAMEWORKS)
    run = run_disttest(cwd=site.project, env={"PYTHONHASHSEED": ""})
    assert run["test_after_the_failures"].outcome == "passed", run.output


def test_lightning_cannot_be_preloaded():
    run = run_disttest("--preload=lightning_fabric")
    assert re.search(r"cannot preload lightning_fabric: \S+ reads (LOCAL_)?RANK", run.output)
    assert run.code == 4


def test_under_plain_pytest(site):
    site.install(library="def function(): pass")
    site.write(one_test=THREE_FAILURES.format("from library import function", ""))
    run = run_module(
        "pytest",
        "-p",
        "disttest._plugin",
        cwd=site.project,
        env={**site.variables, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1},
    )
    assert_fail_as_written(run)
    assert site.imports["library"] == 3  # By pytest, and by each rank's holder.


def test_ranks_that_are_killed_have_still_told_of_their_imports(site):
    site.install(lazy="import time; time.sleep(0.05)")
    site.write(one_test=THREE_FAILURES.format("import os", "import lazy; os.abort()"))
    run = run_disttest("--world-size=1", cwd=site.project, env=site.variables)
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert site.imports["lazy"] == 2  # By the first rank, and by the holder.


def test_coverage_of_an_installed_library_has_what_only_ranks_run(site):
    site.install(library="if _os.getenv('RANK') == '1':\n    ON_RANK_1 = True")
    site.write(one_test=THREE_FAILURES.format("import library", ""))
    options = ("-p", "pytest_cov", "--cov=library", "--cov-report=json")
    variables = {**site.variables, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    assert_fail_as_written(run_disttest(*options, cwd=site.project, env=variables))
    totals = json.loads((site.project / "coverage.json").read_text())["totals"]
    assert (totals["covered_lines"], totals["missing_lines"]) == (5, 0)


def test_what_a_fork_would_spoil_is_done_in_each_rank(site):
    own = "\nPID = _os.getpid()"
    site.install(
        gpu="import torch\ntry: torch.cuda.init()\nexcept Exception: pass" + own,
        file="FILE = open(__file__)" + own,
        folder="import tempfile; FOLDER = tempfile.TemporaryDirectory()" + own,
        handler="import signal; signal.signal(signal.SIGUSR1, print)" + own,
        named=own,
        sees_patch="from torch.cuda import is_available" + own,
    )
    names = "gpu, file, folder, handler, named"
    patch = "import torch; torch.cuda.is_available = lambda: False; import sees_patch"
    check = f"assert {{each.PID for each in ({names}, sees_patch)}} == {{os.getpid()}}"
    site.write(one_test=THREE_FAILURES.format(f"import os, {names}\n{patch}", check))
    variables = {**site.variables, "DISTTEST_IMPORT_IN_RANKS": "named"}
    assert_fail_as_written(run_disttest(cwd=site.project, env=variables))


def test_slow_imports_are_named_and_not_booked_to_a_call(site):
    site.install(slow="import time; time.sleep(2)", lazy="import time; time.sleep(2)")
    site.write(
        conftest=DURATIONS,
        one_test="import slow\ndef test_fails(): import lazy; assert 0",
        two_test="def test_passes(): import lazy",
    )
    variables = {**site.variables, "DISTTEST_IMPORT_IN_RANKS": "lazy"}
    run = run_disttest("-p", "no:randomly", cwd=site.project, env=variables)
    assert re.search(r"imports took \S+ s, most of this run: lazy \S+ s, slow", run.output)
    assert "each new rank imports lazy again, since it is named in DISTTEST_IMPORT_" in run.output
    # Less than any one of the imports.
    assert [float(each) < 2 for each in re.findall(r"call took (\S+)", run.output)] == [True] * 2
