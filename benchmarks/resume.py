"""Measures --check-resume: on planted faults, against torchrun, and on the frameworks' savers."""

import argparse
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import processes

from disttest import free_port

EXAMPLES = processes.PROGRAMS.parent.parent / "examples" / "resume"
TARGET = 8
_ENDING = re.compile(r"weights: [-\d.e]+|\w+(?:Error|Exception)(?:: .*|$)", re.M)
# What turns each example into the use that the saver's own manual shows.
AS_DOCUMENTED = {
    "dcp": {
        'f"step-{step + 1:08}"': '"checkpoint"',
        "group, saving =": 'print("first step:", first)\ngroup, saving =',
    },
    "trainer": {
        ", callbacks=[MarkComplete()]": "",
        "=last_checkpoint()": "=transformers.trainer_utils.get_last_checkpoint(folder)",
        'print("weights': 'print("last step:", trainer.state.global_step)\nprint("weights',
    },
    "accelerate": {'save(folder / f"step': 'accelerator.save_state(folder / f"step'},
    "lightning": {"plugins=[RenamingIO()],": "", "def on_train_batch_start": "def unused"},
}


def faults(options: argparse.Namespace, scratch: Path) -> bool:
    suite, results = processes.PROGRAMS / "resume_suite.py", scratch / "results.xml"
    processes.run((*processes.DISTTEST, suite, f"--junitxml={results}"), {}, exit_codes=(0, 1))
    planted, twins = [], []
    for case in ElementTree.parse(results).iter("testcase"):
        name = case.attrib["name"]
        line = "".join(each.get("message", "").partition("\n")[0] for each in case)
        if words := re.search(r": (.*)-gloo", name):
            planted.append(is_right := "ResumeMismatch" in line and words[1] in line)
        else:
            twins.append(is_right := not line)
        if not is_right:
            print(f"{name}: {line or 'passed'}")
    print(f"{sum(planted)} of {len(planted)} faults caught with the right cause")
    print(f"{sum(twins)} of {len(twins)} twins passed")
    return all([*planted, *twins])


def speed(options: argparse.Namespace, scratch: Path) -> bool:
    """A point's cost is what the whole check takes more than one of the empty folder alone.

    It is shared among the runs that were made, since points that leave one state have one run.
    """
    script, tally = scratch / "train.py", scratch / "runs"
    counting = f"\nimport os\nif os.environ['RANK'] == '0': print(file=open({str(tally)!r}, 'a'))\n"
    script.write_text(counting + (EXAMPLES / "with_dcp.py").read_text("utf-8"), "utf-8")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1")
    restart = (*torchrun, f"--master-port={free_port()}", "--nproc-per-node=2", script)
    restarts, checks, runs = [], [], []
    for option in ("--crash-point=0.0+0", "--check-resume"):
        restarts.append(cost((*restart, scratch / f"restart-{len(restarts)}")))
        tally.unlink()
        checks.append(cost((*processes.DISTTEST, "run", option, script, "{tmp_path}")))
        runs.append(len(tally.read_bytes()))
    points, ratios = runs[1] - runs[0], []
    for at, unit in enumerate(("s", "CPU s")):
        own, theirs = (checks[1][at] - checks[0][at]) / points, min(each[at] for each in restarts)
        ratios.append(theirs / own)
        print(
            f"the whole check {checks[1][at]:.1f} {unit}, each of {points} points {own:.2f},",
            end="",
        )
        print(f" torchrun {theirs:.2f}: {ratios[-1]:.1f}x")
    return min(ratios) >= TARGET


def cost(command: Sequence[object]) -> tuple[float, float]:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    processes.run(command, {})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, sum(after[:2]) - sum(before[:2])


def examples(options: argparse.Namespace, scratch: Path) -> bool:
    """Each safe pattern must pass, with all its points."""
    failed = [name for name in options.savers if findings(EXAMPLES / f"with_{name}.py", scratch)]
    return not failed


def savers(options: argparse.Namespace, scratch: Path) -> bool:
    """Each finding in a saver's plain use must show after a real kill."""
    is_fine = True
    for name in options.savers:
        source = (EXAMPLES / f"with_{name}.py").read_text("utf-8")
        for old, new in AS_DOCUMENTED[name].items():
            assert old in source, old
            source = source.replace(old, new)
        (plain := scratch / f"plain_{name}.py").write_text(source, "utf-8")
        kept = findings(plain, scratch)
        whole = job(scratch, plain, scratch / f"{name}-whole") if kept else ""
        for state, line in kept.items():
            folder, killer = scratch / f"{name}-{state.name}", processes.PROGRAMS / "killed_at.py"
            if job(scratch, killer, state, plain, folder) != "killed":
                print(f"  {state.name}: the real job did not pass through this state")
                is_fine = False
                continue
            resumed = job(scratch, plain, folder)
            print(f"  {state.name}, after a real SIGKILL: {resumed}; the whole run: {whole}")
            if "started again" in line:
                is_fine &= resumed.startswith("first step: 0")
            else:
                is_fine &= re.sub(r"first step: \d+", "first step: 0", resumed) != whole
    return is_fine


def findings(script: Path, scratch: Path) -> dict[Path, str]:
    """Prints the report's first lines, and returns each finding's by the folder that was kept."""
    logs = scratch / script.stem
    command = (*processes.DISTTEST, "run", "--check-resume", f"--report-dir={logs}", script)
    done = subprocess.run(
        [*map(str, command), "{tmp_path}"],
        env=processes.environment({}),
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    lines = re.findall(r"^(?:(?:Also: )?ranks? .*|disttest: .* was resumed.*)", output, re.M)
    print(f"{script.name}: exit code {done.returncode}", *lines, sep="\n  ", flush=True)
    pairs = zip(re.findall(r"^At crash point (\S+),", output, re.M), lines, strict=False)
    kept = {next(logs.glob(f"*/*/crash-point-{point}")): line for point, line in pairs}
    if done.returncode and not kept:
        raise SystemExit(output[-4000:])
    return kept


def job(scratch: Path, *arguments: Path) -> str:
    """Runs two ranks with no disttest, in a process group of their own, and says how they ended."""
    arguments[-1].mkdir(exist_ok=True)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": 1}
    shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryFile("w+", dir=scratch) as log:
        for rank in range(2):
            variables = processes.environment(shared | {"RANK": rank, "LOCAL_RANK": rank})
            command, group = [sys.executable, *arguments], ranks[0].pid if ranks else 0
            ranks.append(
                subprocess.Popen(
                    command, env=variables, stdout=log, stderr=log, process_group=group
                )
            )
        if [each.wait() for each in ranks] == [-signal.SIGKILL] * 2:
            return "killed"
        log.seek(0)
        text = log.read()
    steps = re.findall(r"(?:first|last) step: \d+", text)[:1]
    return ", ".join([*steps, _ENDING.findall(text)[0]])


def main() -> int:
    parts = {each.__name__: each for each in (faults, speed, examples, savers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--savers", nargs="+", choices=AS_DOCUMENTED, default=list(AS_DOCUMENTED))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return int(not parts[options.part](options, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
