"""What tests/gpu/run does: runs disttest on a GPU, and judges each result."""

import argparse
import dataclasses
import functools
import itertools
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from disttest._evidence.wording import table
from disttest._platform.gpu import devices
from tests.gpu import model_table
from tests.support import finding_examples
from tests.support.runs import ROOT, Case, read_junit, user_environment

TIME_LIMIT = 560
SIDE_BY_SIDE = 4
NCCL = ROOT / "tests" / "nccl" / "scenarios"
BUDGETS = ROOT / "tests" / "library" / "scenarios" / "budgets.py"
PROGRAMS = {
    "may hang": [NCCL / "hazards.py"],
    "others": [NCCL / f"{name}.py" for name in ("legal", "layouts", "refused")],
}
SCENARIOS = Path(__file__).parent / "scenarios"
FRAMEWORKS = [
    ROOT / "tests" / "integration" / "scenarios" / f"{name}.py" for name in ("training", "one_rank")
]
MEMORY = SCENARIOS / "memory.py"
# The examples of findings that suit any backend: they use its device, or need no tensor.
NO_TENSORS = ("lone_skip", "missed_fault", "rank_crashes", "rank_raises", "slow_rank")
EXAMPLES = [
    each
    for each in finding_examples.read_all()
    if "world.device" in each.source or each.name in NO_TENSORS
]

Row = tuple[str, str, bool]


def all_pass(cases: dict[str, Case]) -> list[Row]:
    outcomes = [case.outcome for case in cases.values()]
    summary = ", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes)))
    wrong = [(name, case.first_line, False) for name, case in cases.items() if is_failure(case)]
    return [("all", summary, "passed" in outcomes and not wrong), *wrong]


def examples(cases: dict[str, Case]) -> list[Row]:
    """Which rank fails, and how, is the same as on gloo, but for a send that blocks on NCCL."""
    rows = []
    for example in EXAMPLES:
        bug, fixed = example.cases(cases)
        pattern = example.start.replace("UnfinishedWork", "UnfinishedWork|.*: Deadlock")
        rows.append((example.name, said(bug), bool(re.match(pattern, bug.first_line))))
        rows.append((f"{example.name}, fixed", said(fixed), fixed.outcome == "passed"))
    return rows


def as_named(cases: dict[str, Case], may_skip: bool) -> list[Row]:
    """A case's last parameter is its finding, if it is capitalised. The other cases must pass."""
    rows = []
    for name, case in cases.items():
        finding = re.search(r"[-[](?!True|False)([A-Z][a-z]\w+)-\w+-w\d+\]", name)
        expected = finding[1] if finding else "passed"
        if not (may_skip and case.outcome == "skipped"):
            rows.append((name, said(case), expected in said(case)))
    return rows


def as_on_gloo(cases: dict[str, Case]) -> list[Row]:
    """Each case ends as its twin on gloo does, which other tests have judged."""
    # Or twins that fail alike, as at an import, would count as right.
    rows = all_pass({name: case for name, case in cases.items() if "legal" in name})
    for name, case in cases.items():
        if (twin := re.sub(r"nccl\w*-w", "gloo-w", name)) != name:
            rows.append((name, said(case), twin in cases and said(cases[twin]) == said(case)))
    return rows


def is_failure(case: Case) -> bool:
    return case.outcome in ("failed", "error")


def said(case: Case) -> str:
    return case.first_line.partition(" at ")[0][:70] if is_failure(case) else case.outcome


@dataclasses.dataclass
class Check:
    name: str
    arguments: list
    judge: Callable[[dict[str, Case]], list[Row]] = lambda cases: []
    side: str | None = None
    """The column of the table of model against hardware that its cases go into."""
    process: subprocess.Popen | None = None


def checks(nccl: str, gloo: str, has_gpu: bool) -> list[Check]:
    """The longest first."""
    on_nccl = f"--backend={nccl}"
    has_frameworks = has_gpu and all(map(find_spec, ("accelerate", "lightning", "transformers")))
    named = functools.partial(as_named, may_skip=not has_gpu)
    on_memory = [] if has_gpu else ["-k", "not leak"]
    # The programs assert their values, so that it is NCCL that fails them, and not our checks.
    bare = [on_nccl, *["--allow=InvalidArgument,BufferRace", "--case-timeout=25"] * has_gpu]
    return [
        *(Check(f"{name} on NCCL", [*bare, *PROGRAMS[name]], side="hardware") for name in PROGRAMS),
        *(
            Check(f"frameworks: {each.stem}", [f"--backend={nccl},gloo", each], as_on_gloo)
            for each in FRAMEWORKS * has_frameworks
        ),
        Check("features", [on_nccl, SCENARIOS / "features.py"], named),
        Check("comparisons", [on_nccl, SCENARIOS / "comparisons.py"], named),
        Check(f"suites on {nccl}", [on_nccl, "--world-size=3", "suites"], all_pass),
        Check(
            "the model", ["--backend=nccl_sim", *itertools.chain(*PROGRAMS.values())], side="model"
        ),
        Check("examples/findings", [on_nccl, *(each.path for each in EXAMPLES)], examples),
        Check(f"suites on {gloo}", [f"--backend={gloo}", "--world-size=3", "suites"], all_pass),
        Check("leaks and races", [f"--backend={nccl},{gloo}", MEMORY, *on_memory], named),
        Check("training", [on_nccl, SCENARIOS / "training.py"], named),
        Check("measure()", [on_nccl, BUDGETS], all_pass),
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
            env=user_environment(DISTTEST_LEASE_DIR=folder, HF_HUB_OFFLINE=1),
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


def cases_in(folder: Path) -> dict[str, Case]:
    return read_junit(xml) if (xml := folder / "junit.xml").exists() else {}


def model_against_hardware(planned: list[Check], logs: Path, backend: str) -> list[tuple]:
    sides = {"model": {}, "hardware": {}}
    for number, check in enumerate(planned):
        if check.side:
            sides[check.side] |= cases_in(logs / str(number))
    return model_table.rows(**sides, backend=backend)


def rows_of(check: Check, folder: Path) -> list[Row]:
    if check.process is None:
        return [("all", "not started: the time was up", False)]
    cases, code = cases_in(folder), check.process.returncode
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
    compared = model_against_hardware(planned, logs, backends[0])
    print(*table([("program", "model", "hardware", "verdict"), *compared]), "", sep="\n")
    print(*table([("check", "case", "verdict", "seen"), *rows]), sep="\n")
    wrong = sum(row[2] != "ok" for row in rows) + sum(row[3].isupper() for row in compared)
    where = "A rehearsal: nothing ran on a GPU. " if options.rehearse else ""
    total, seconds = len(rows) + len(compared), time.monotonic() - began
    print(f"\n{where}{wrong} of {total} wrong, in {seconds:.0f} s. Logs: {logs}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
