"""Times whole commands, and weighs them with all their descendants."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).absolute().parent / "programs"
DISTTEST = (sys.executable, "-m", "disttest")
# The same for every harness: one thread a rank, cached bytecode, and no unrelated plugins.
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "-q -p no:cacheprovider",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(PROGRAMS.parent.parent), os.environ.get("PYTHONPATH")])
    ),
}


def environment(variables: Mapping[str, object]) -> dict[str, str]:
    return os.environ | _VARIABLES | {name: str(value) for name, value in variables.items()}


def run(
    command: Sequence[object],
    variables: Mapping[str, object],
    *,
    weigh: bool = False,
    exit_codes: Sequence[int] = (0,),
) -> float:
    """Seconds; or with `weigh` the peak PSS in MiB, whose sampling would spoil a timing."""
    arguments = list(map(str, command))
    peak = 0.0
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+b") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            arguments, cwd=folder, env=environment(variables), stdout=log, stderr=subprocess.STDOUT
        )
        while weigh and process.poll() is None:
            peak = max(peak, _weigh(psutil.Process(process.pid)))
        code = process.wait()
        seconds = time.perf_counter() - start
        if code not in exit_codes:
            log.seek(0)
            output = log.read()[-4000:].decode(errors="replace")
            raise SystemExit(f"{' '.join(arguments)} exited with {code}:\n{output}")
    return peak if weigh else seconds


def _weigh(root: psutil.Process) -> float:
    """Stops the family meanwhile, or a short run would be over before it was weighed."""
    family, total = [root], 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.suspend()
            family.extend(process.children())
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    for process in reversed(family):  # A controller must not find its zygote still stopped.
        with contextlib.suppress(psutil.Error):
            process.resume()
    time.sleep(0.05)
    return total / 2**20
