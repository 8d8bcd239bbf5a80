"""The conformance cases fail when the backend is wrong."""

import collections
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.runs import run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "planted.py"
# Each failure costs a new gang, so most cases that repeat a procedure are left out.
CHOSEN = "TestHealthy or group_sum or barrier_group or not (group or cuda)"


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each class, the text of each case's failure, or None if it did not fail."""
    xml = tmp_path_factory.mktemp("planted") / "junit.xml"
    run = run_disttest("--world-size=3", SCENARIO, "-k", CHOSEN, env={"XML_OUTPUT_FILE": xml})
    assert run.code == 1, run.output
    by_class = collections.defaultdict(dict)
    for case in ElementTree.parse(xml).iter("testcase"):
        assert case.find("error") is None, run.output
        if case.find("skipped") is None:
            cases = by_class[case.get("classname").rpartition(".")[2]]
            cases[case.get("name").partition("[")[0]] = case.findtext("failure")
    return by_class


def test_with_no_fault_the_gpu_cases_procedures_hold_on_the_cpu(failures):
    assert list(failures["TestHealthy"].values()) == [None] * 44


def test_a_wrong_reduction_fails_every_reduction_and_nothing_else(failures):
    cases = failures["TestWrongReduction"]
    failed = {name for name, text in cases.items() if text}
    assert failed == {name for name in cases if "reduce" in name}
    assert len(failed) == 14
    assert all("elements differ" in cases[name] for name in failed)


def test_one_corrupt_element_on_the_last_rank_fails_every_transfer(failures):
    cases = dict(failures["TestCorruptElement"])
    assert "elements differ" in cases.pop("test_irecv")
    assert len(cases) == 24
    for name, text in cases.items():
        assert "rank 2" in (text or "").strip().partition("\n")[0], name
        assert " 1 of " in text, name


def test_a_barrier_that_does_not_wait_fails_every_barrier_case(failures):
    cases = failures["TestBarrierThatDoesNotWait"]
    assert len(cases) == 4
    for name, text in cases.items():
        symptom = "RuntimeError not raised" if "timeout" in name else "left the barrier before"
        assert symptom in (text or ""), name


def test_gradients_that_are_not_shared_fail_the_training_case(failures):
    text = failures["TestGradientsNotShared"]["test_DistributedDataParallelCPU"]
    assert "the parameters after 1 rounds" in text
