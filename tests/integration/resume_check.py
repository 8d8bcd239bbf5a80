"""The safe ways to save that the manual shows resume as the same run."""

from pathlib import Path

from tests.support.runs import ROOT, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "resume" / "examples.py"


def test_each_example_resumes():
    run = run_disttest(SCENARIO, "--case-timeout=200", env={"HF_HUB_OFFLINE": 1})
    assert len(run.cases) == len(list((ROOT / "examples" / "resume").glob("*.py"))), run.output
    assert run.not_passed("test_example") == {}
    assert all(
        "resumed from 3" in case.properties["disttest_resumed"] for case in run.cases.values()
    )
