"""Holds what nccl_sim says of each program against what NCCL does with it."""

from tests.support.runs import Case

# NCCL only may go wrong on these, so to run them once proves nothing.
BY_CHANCE = (
    "test_buffer_used_in_flight",
    "test_future_that_is_only_done",
    "test_groups_in_opposite_orders",
)
RUNS = "runs"


def outcome(case: Case | None) -> str:
    """What happened to the program. Those of refused.py pass by expecting an error."""
    if case is None:
        return "not run"
    if case.outcome == "skipped":
        return "skipped"
    if case.outcome == "passed":
        return "raises" if case.classname.endswith("refused") else RUNS
    if "DID NOT RAISE" in case.text and case.classname.endswith("refused"):
        return RUNS
    kind = case.first_line.partition(": ")[2].split(" ")[0].rstrip(":")
    if kind in ("Deadlock", "OperationTimeout"):
        return "hangs"
    if case.classname.endswith("refused") or kind in ("NotChecked", ""):
        return f"unclear: {case.first_line[:50]}"
    is_wrong = kind in ("AssertionError", "InvalidArgument", "BufferRace")
    return "wrong data" if is_wrong else "raises"


def verdict(name: str, model: str, hardware: str) -> str:
    """In capitals if the model, or the run, needs mending."""
    if any(each.startswith(("not run", "unclear")) for each in (model, hardware)):
        return "NO RESULT"
    if "skipped" in (model, hardware):
        return "skipped"
    if model == RUNS:
        return "agree" if hardware == RUNS else "TOO LAX"
    if hardware == RUNS:
        return "stricter, by design" if name.startswith(BY_CHANCE) else "TOO STRICT"
    return "agree" if model == hardware else "both fail"


def rows(model: dict[str, Case], hardware: dict[str, Case], backend: str) -> list[tuple[str, ...]]:
    """The program, the two outcomes and the verdict. `backend` is that of the hardware."""
    model, hardware = _by_program(model, "nccl_sim"), _by_program(hardware, backend)
    pairs = {
        name: (outcome(model.get(name)), outcome(hardware.get(name))) for name in model | hardware
    }
    return [(name, *pair, verdict(name, *pair)) for name, pair in pairs.items()]


def _by_program(cases: dict[str, Case], backend: str) -> dict[str, Case]:
    return {name.replace(f"{backend}-w", "w"): case for name, case in cases.items()}
