"""The assertions on replicas and references, on real ranks."""

from pathlib import Path

from tests.support.runs import run_disttest


def test_they_pass_and_fail_alike_on_all_ranks():
    run = run_disttest(Path(__file__).parent / "scenarios" / "replicas.py")
    assert list(run.outcomes.values()) == ["passed"] * 13, run.output
