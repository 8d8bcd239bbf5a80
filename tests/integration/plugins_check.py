"""Each row of the manual's table of plugins, on the real plugin."""

import re

import pytest

from tests.support.runs import ROOT, run_disttest


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "some_test.py").write_text(f"{PREAMBLE}\n{source}")
        return run_disttest(*arguments, cwd=tmp_path)

    return run


PREAMBLE = """
import os, random, time, pytest, torch, torch.distributed as dist

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
"""


def test_every_plugin_in_the_manual_is_checked_here():
    page = (ROOT / "docs" / "pytest.md").read_text("utf-8")
    section = page.partition("\n## Plugins\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w-]+)` \|", section, re.M)
    checked = {name for name in globals() if name.startswith("test_plugin_")}
    assert {f"test_plugin_{name.replace('-', '_')}" for name in rows} == checked


def test_plugin_hypothesis(run):
    done = run(
        """
from hypothesis import assume, example, given, settings, strategies as st

@example(0).xfail(raises=ZeroDivisionError)
@settings(max_examples=20, deadline=10)
@given(st.integers(1, 50))
def test_same_examples(n):
    1 / n
    assume(n != 7)
    time.sleep(0.03 * dist.get_rank())
    assert gathered(n) == [n, n]

@given(st.integers(1, 50))
def test_fails_on_one_rank(n):
    dist.all_reduce(torch.ones(n))
    assert n < 10 or dist.get_rank() == 0
""",
        "-phypothesispytest",
    )
    assert done["test_same_examples"].outcome == "passed", done.output
    assert done["test_fails_on_one_rank"].first_line.startswith("rank 1: AssertionError")
    assert "Hypothesis's example, not shrunk: n=" in done["test_fails_on_one_rank"].text


def test_plugin_syrupy(run, tmp_path):
    source = """
def test_shared(snapshot): assert {"a": VALUE} == snapshot
def test_own(world, snapshot): assert world.rank == snapshot(name=f"rank {world.rank}")
def test_skipped(snapshot):
    if VALUE > 1:
        pytest.skip("later")
    assert 0 == snapshot
def test_kills_the_gang(): os.abort()
VALUE = """
    file = tmp_path / "__snapshots__" / "some_test.ambr"
    run(source + "1", "-psyrupy", "--snapshot-update")
    written = file.read_text()
    assert written.count("# name:") == 4
    update = "--snapshot-update"
    for options in ([], [update], ["-kshared", update], ["-kown", update], [".", "-kown", update]):
        done = run(source.replace("os.abort()", "pass") + "1", "-psyrupy", *options)
        assert (done.code, file.read_text()) == (0, written), done.output
        assert "unused" not in done.output
    assert run(source + "2", "-psyrupy")["test_shared"].outcome == "failed"
    run(source + "2", "-psyrupy", "--snapshot-update")
    assert file.read_text() == written.replace("'a': 1", "'a': 2")


def test_plugin_pytest_randomly(run):
    source = """
def test_seed(record_property):
    first, second = gathered((random.random(), torch.rand(1).item()))
    assert first[0] == second[0] and first[1] != second[1]  # It does not seed torch.
    record_property("drawn", first)
"""
    first = run(source, "-prandomly")
    seed = re.search(r"--randomly-seed=\d+", first.output)[0]
    again = run(source, "-prandomly", seed)
    assert (first.code, again.code) == (0, 0), first.output
    assert first["test_seed"].properties == again["test_seed"].properties


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_plugin_pytest_timeout(run, method):
    done = run(
        """
@pytest.mark.timeout(1)
def test_slow(world): time.sleep(3600 * world.rank)

def test_deadlocks(world):
    if world.rank: dist.barrier()
""",
        "-ptimeout",
        "--timeout=50",
        f"--timeout-method={method}",
    )
    assert done["test_slow"].first_line.startswith("rank 1: OperationTimeout"), done.output
    assert "timeout of 1 s" in done["test_slow"].first_line
    assert done["test_deadlocks"].first_line.startswith("rank 0: Deadlock")


def test_plugin_pytest_rerunfailures(run, tmp_path):
    done = run(
        """
def test_deadlocks(world):
    if world.rank:
        with open("tries", "a") as file: file.write("x")
        dist.barrier()
""",
        "-pxdist",
        "-prerunfailures",
    )
    assert done["test_deadlocks"].first_line.startswith("rank 0: Deadlock"), done.output
    assert (tmp_path / "tries").read_text() == "x"


def test_plugin_pytest_xdist(run):
    done = run("def test_a(): dist.barrier()\ndef test_b(): assert False", "-pxdist", "-n2")
    assert done.outcomes == {"test_a[gloo-w2]": "passed", "test_b[gloo-w2]": "failed"}


def test_plugin_pytest_cov(run, tmp_path):
    (tmp_path / "roles.py").write_text(
        "def role(rank):\n    if rank:\n        return 1\n    return 0\n"
    )
    source = "import roles\ndef test_role(world): roles.role(world.rank)"
    assert re.search(r"roles.py +4 +0 +100%", run(source, "-ppytest_cov", "--cov=roles").output)


def test_plugin_pytest_mock(run):
    source = """
def test_patches(mocker):
    mocker.patch("torch.distributed.get_rank", return_value=7)
    assert dist.get_rank() == 7
def test_after(world): assert dist.get_rank() == world.rank
"""
    assert list(run(source, "-ppytest_mock").outcomes.values()) == ["passed"] * 2


def test_plugin_pytest_asyncio(run):
    done = run(
        """
import asyncio

@pytest.mark.asyncio
async def test_passes(): await asyncio.to_thread(dist.barrier)

@pytest.mark.asyncio
async def test_fails(world): assert world.rank == 0
""",
        "-pasyncio",
    )
    assert done["test_passes"].outcome == "passed", done.output
    assert done["test_fails"].first_line.startswith("rank 1: AssertionError")
