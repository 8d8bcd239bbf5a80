"""--sanitize raises no false alarm on the conformance cases or on the examples of training."""

import pytest

from tests.support.runs import ROOT, run_disttest

TRAINING = ROOT / "examples" / "training"


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "all_test.py").write_text("from disttest.conformance import TestDistBackend\n")
    return tmp_path / "all_test.py"


def assert_passes(*arguments):
    run = run_disttest("--sanitize", *arguments)
    assert run.code == 0 and "passed" in run.outcomes.values(), run.output


def test_conformance_on_gloo(cases):
    assert_passes(cases, "--world-size=3")


def test_conformance_on_nccl_sim(cases):
    assert_passes(cases, "--backend=nccl_sim", "--world-size=3")


def test_examples():
    assert_passes(TRAINING, "--world-size=4")
