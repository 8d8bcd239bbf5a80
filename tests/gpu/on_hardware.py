"""What tests/gpu/run does: runs disttest on a GPU, and judges each result."""

import argparse
import dataclasses
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from disttest._evidence.wording import table
from disttest._platform.gpu import devices
from tests.support.broken_examples import EXPECTED
from tests.support.runs import ROOT, Case, read_junit, user_environment

TIME_LIMIT = 450
SIDE_BY_SIDE = 4
NCCL = ROOT / "tests" / "nccl" / "scenarios"
MEMORY = Path(__file__).parent / "scenarios" / "memory.py"
# Each of these is certain on NCCL. Of the other hazards it only promises that they may hang.
CERTAIN = {
    "test_tags_out_of_order": "InvalidArgument",
    "test_transposed_on_one_side": "InvalidArgument",
    "test_buffer_used_in_flight": "BufferRace",
}

Row = tuple[str, str, bool]


def all_pass(cases: dict[str, Case]) -> list[Row]:
    outcomes = [case.outcome for case in cases.values()]
    summary = ", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes)))
    wrong = [(name, case.first_line, False) for name, case in cases.items() if is_failure(case)]
    return [("all", summary, "passed" in outcomes and not wrong), *wrong]


def each_passes(cases: dict[str, Case]) -> list[Row]:
    return [(name, said(case), not is_failure(case)) for name, case in cases.items()]


def broken_examples(cases: dict[str, Case]) -> list[Row]:
    """Which rank fails, and how, is the same as on gloo, but for a send that blocks on NCCL."""
    rows = []
    for example, start in EXPECTED.items():
        found = [case for case in cases.values() if f"/{example}.py:" in case.first_line]
        pattern = start.replace("UnfinishedWork", "UnfinishedWork|.*: Deadlock")
        is_right = bool(found and re.match(pattern, found[0].first_line))
        rows.append((example, said(found[0]) if found else "not found", is_right))
    return rows


def memory(cases: dict[str, Case]) -> list[Row]:
    return [
        (
            name,
            said(case),
            "BufferRace" in said(case) if "test_race" in name else case.outcome == "passed",
        )
        for name, case in cases.items()
    ]


def hazards(cases: dict[str, Case]) -> list[Row]:
    rows = []
    for name, case in cases.items():
        kind = CERTAIN.get(name.partition("[")[0])
        is_right = f": {kind or 'Deadlock'}" in case.first_line or not (kind or is_failure(case))
        rows.append(
            (
                name,
                "passed: no hang this time" if case.outcome == "passed" else said(case),
                is_right,
            )
        )
    return rows


def is_failure(case: Case) -> bool:
    return case.outcome in ("failed", "error")


def said(case: Case) -> str:
    return case.first_line.partition(" at ")[0][:70] if is_failure(case) else case.outcome


@dataclasses.dataclass
class Check:
    name: str
    arguments: list
    judge: Callable[[dict[str, Case]], list[Row]]
    process: subprocess.Popen | None = None


def checks(nccl: str, gloo: str, has_gpu: bool) -> list[Check]:
    """The longest first."""
    on_nccl, broken = f"--backend={nccl}", sorted((ROOT / "examples" / "broken").glob("*.py"))
    on_memory = [] if has_gpu else ["-k", "not leak"]
    return [
        Check("nccl_sim: may hang", [on_nccl, NCCL / "hazards.py", "--case-timeout=25"], hazards),
        Check(f"suites on {nccl}", [on_nccl, "--world-size=3", "suites"], all_pass),
        Check("nccl_sim: taken", [on_nccl, NCCL / "legal.py"], each_passes),
        Check("examples/broken", [on_nccl, "--world-size=3", *broken], broken_examples),
        Check("nccl_sim: refused", [on_nccl, NCCL / "refused.py"], each_passes),
        Check(f"suites on {gloo}", [f"--backend={gloo}", "--world-size=3", "suites"], all_pass),
        Check("leaks and races", [f"--backend={nccl},{gloo}", MEMORY, *on_memory], memory),
    ]


def start(check: Check, folder: Path) -> None:
    folder.mkdir()
    options = ["--case-timeout=60", "-pno:cacheprovider", f"--report-dir={folder}"]
    with (folder / "output").open("w") as output:
        check.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "disttest",
                *options,
                f"--junitxml={folder}/junit.xml",
                *check.arguments,
            ],
            # A folder of leases each, so that they run side by side on one GPU.
            env=user_environment(DISTTEST_LEASE_DIR=folder),
            stdout=output,
            stderr=output,
        )


def run_all(planned: list[Check], logs: Path) -> None:
    deadline, waiting, running = time.monotonic() + TIME_LIMIT, list(enumerate(planned)), []
    while (waiting or running) and time.monotonic() < deadline:
        if waiting and len(running) < SIDE_BY_SIDE:
            number, check = waiting.pop(0)
            start(check, logs / str(number))
            running.append(check.process)
        time.sleep(0.1)
        running = [process for process in running if process.poll() is None]
    for process in running:
        process.send_signal(signal.SIGTERM)
    for process in running:
        process.wait()


def rows_of(check: Check, folder: Path) -> list[Row]:
    if check.process is None:
        return [("all", "not started: the time was up", False)]
    xml = folder / "junit.xml"
    cases = read_junit(xml) if xml.exists() else {}
    code = check.process.returncode
    ending = [] if cases and code in (0, 1) else [("the run", f"exit code {code}", False)]
    return [*check.judge(cases), *ending]


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--logs", type=Path, help="where to keep each run's output and report")
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script on nccl_sim and gloo, with no GPU"
    )
    options = parser.parse_args()
    try:
        if not options.rehearse and not devices.visible():
            print("tests/gpu/run needs an NVIDIA GPU, and none can be seen.", file=sys.stderr)
            return 2
    except devices.NvmlError as error:
        print(f"tests/gpu/run needs an NVIDIA GPU, but {error}.", file=sys.stderr)
        return 2
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    logs, began = Path(tempfile.mkdtemp(prefix="gpu-checks-", dir=options.logs)), time.monotonic()
    backends = ("nccl_sim", "gloo") if options.rehearse else ("nccl", "gloo_cuda")
    planned = checks(*backends, has_gpu=not options.rehearse)
    run_all(planned, logs)
    rows = [
        (check.name, name, "ok" if is_right else "WRONG", seen)
        for number, check in enumerate(planned)
        for name, seen, is_right in rows_of(check, logs / str(number))
    ]
    print(*table([("check", "case", "verdict", "seen"), *rows]), sep="\n")
    wrong = sum(row[2] != "ok" for row in rows)
    where = "A rehearsal: nothing ran on a GPU. " if options.rehearse else ""
    print(
        f"\n{where}{wrong} of {len(rows)} wrong, in {time.monotonic() - began:.0f} s. Logs: {logs}"
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
