"""Without any one part of torch that disttest hooks into, no rank crashes and no bug passes."""

import re
from pathlib import Path

import pytest

from disttest._torch import hooks
from disttest._torch.hook import Feature
from tests.support.runs import ROOT, run_disttest

PLANTED = Path(__file__).parent / "scenarios" / "missing_hooks" / "planted.py"
ROWS = dict(enumerate(hooks.TABLE))
FOR_TORCH_CASES = [index for index, row in ROWS.items() if row.needed_for is Feature.TORCH_CASES]
KINDS = "NotChecked|InvalidArgument|ProcessGroupNotFound|Deadlock|OperationTimeout"
KINDS += "|FileRace|CheckpointConflict|SameData"
FOR_GPUS = re.compile("cuda_|accelerator_")


def target(index):
    return ROWS[index].target


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    run = run_disttest(PLANTED, "--tb=line", env={"FOLDER": folder})
    taken = set(map(int, (folder / "taken").read_text().split()))
    assert taken == ROWS.keys() - FOR_TORCH_CASES, run.output
    return run


@pytest.mark.parametrize("index", sorted(ROWS.keys() - FOR_TORCH_CASES), ids=target)
def test_a_planted_bug_is_found_or_not_checked(run, index):
    (case,) = (case for name, case in run.cases.items() if f"[row{index}-" in name)
    assert case.outcome in ("failed", "error")
    assert re.match(rf"(ranks? [-, \d]+: )?({KINDS})\b", case.first_line), case.text
    row = ROWS[index]
    if row.needed_for is Feature.COMFORT:
        assert "NotChecked" not in case.text
    elif row.needed_for is not Feature.HANG_REPORTS and not FOR_GPUS.search(row.target):
        assert f"{row.name}_gone in torch" in case.text


TORCH_CASE = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""
RENAME_IN_TURN = """
import pytest
from disttest._torch import hooks

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    row = hooks.TABLE[int(item.name.split("_")[1])]
    target, row.target = row.target, f"{row.target}_gone"
    row.is_present()
    yield
    row.target, row.problem = target, None
"""


def test_a_case_of_torchs_is_not_left_unwatched(tmp_path):
    tests = "".join(f"    def test_{index}(self): pass\n" for index in FOR_TORCH_CASES)
    (tmp_path / "case_test.py").write_text(TORCH_CASE + tests)
    (tmp_path / "conftest.py").write_text(RENAME_IN_TURN)
    run = run_disttest(cwd=tmp_path)
    for index in FOR_TORCH_CASES:
        assert "NotChecked: could not check torch's own" in run[f"test_{index}"].text
        assert f"{ROWS[index].name}_gone in torch" in run[f"test_{index}"].text


MISMATCHES = """
import torch, torch.distributed as dist

def test_one_that_no_verdict_needs(world):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)

def test_one_that_matching_needs(world, monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d._World, "pg_backend_config")
    test_one_that_no_verdict_needs(world)
"""


def test_names_that_torch_really_lacks(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import torch\ndel torch._C._dynamo.eval_frame._FrameAction"
    )
    (tmp_path / "lacks_test.py").write_text(MISMATCHES)
    run = run_disttest(cwd=tmp_path)
    assert run["test_one_that_no_verdict_needs"].first_line.startswith("rank 1: InvalidArgument")
    assert run["test_one_that_matching_needs"].first_line.startswith("ranks 0-1: NotChecked")


def test_this_torch_has_every_hook():
    # The tests of replicas, of data, of FSDP2 and of resuming use these on real instances.
    of_instances = (hooks.DDP_HOOKS, hooks.FSDP_MODULE_NAME, hooks.BATCH_COUNT, hooks.INDEX_SAMPLER)
    of_instances += (hooks.UNSAVED_BUFFERS, hooks.DATASET, hooks.WORKER_COUNT)
    rows = [row for row in hooks.TABLE if not FOR_GPUS.search(row.name) and row not in of_instances]
    needed = [row for row in rows if not (row.is_late and row.needed_for is Feature.COMFORT)]
    assert [row.problem for row in needed if not row.is_present() and row.problem] == []


def test_no_other_file_names_a_private_part_of_torch():
    private = re.compile(r"^[^#\"\n]*\b(torch|dist)(\.\w+)*\._[a-zA-Z]", re.M)
    sources = (ROOT / "disttest").rglob("*.py")
    found = [path for path in sources if private.search(path.read_text("utf-8"))]
    assert {path.parent.name for path in found} <= {"_torch"}
