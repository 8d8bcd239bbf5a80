"""The table of tests/gpu/run shows a rule that is too strict, as well as one that is too lax."""

import pytest

from tests.gpu import model_table
from tests.support.runs import Case

PASSED = Case("passed")


def failed(kind, file="hazards"):
    return Case("failed", text=f"rank 0: {kind} at a.py:1: why", classname=file)


@pytest.mark.parametrize(
    ("name", "model", "hardware", "expected"),
    [
        ("test_a", PASSED, PASSED, ("runs", "runs", "agree")),
        ("test_a", PASSED, failed("AssertionError"), ("runs", "wrong data", "TOO LAX")),
        ("test_a", failed("Deadlock"), PASSED, ("hangs", "runs", "TOO STRICT")),
        ("test_a", failed("Deadlock"), failed("OperationTimeout"), ("hangs", "hangs", "agree")),
        ("test_a", failed("TypeError"), failed("AssertionError"), ("raises", "wrong data", "both")),
        ("test_a", PASSED, None, ("runs", "not run", "NO RESULT")),
        ("test_a", failed("Deadlock"), failed("NotChecked"), ("hangs", "unclear", "NO RESULT")),
        (model_table.BY_CHANCE[0], failed("BufferRace"), PASSED, ("wrong", "runs", "stricter")),
        (
            "test_refused",
            Case("passed", classname="refused"),
            failed("Failed: DID NOT RAISE", "refused"),
            ("raises", "runs", "TOO STRICT"),
        ),
    ],
)
def test_a_row(name, model, hardware, expected):
    on_gpu = {f"{name}[nccl-w2]": hardware} if hardware else {}
    ((program, *found),) = model_table.rows({f"{name}[nccl_sim-w2]": model}, on_gpu, "nccl")
    assert program == f"{name}[w2]"
    assert all(map(str.startswith, found, expected)), found
