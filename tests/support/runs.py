"""Runs the launcher, or plain pytest, as a user would, and reads what it reported."""

import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import disttest
from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES
from tests.support import fork_server

ROOT = Path(disttest.__file__).absolute().parent.parent
# A run that sets one of these needs a new interpreter, since it is read at the start.
_READ_AT_START = re.compile(
    r"PYTHON(?!PATH)|PYTORCH|TORCH|CUDA(?!_VISIBLE)|NCCL|GLOO|LD_|LC_|LANG|.*_THREADS"
)
# What makes torch import torch._dynamo, which takes as long as torch itself.
_NEEDS_DYNAMO = re.compile(
    r"torch\.(optim|compile|testing\._internal|distributed\.(fsdp|tensor|pipelining))|DataParallel"
)
_NEEDS_PLUGINS = re.compile(r"-n|--cov")
# They slow each rank's start, and in a sandbox pytest would rewrite all of hypothesis each time.
NO_OTHER_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
# Only a guard against a hung run; no test depends on its value.
PATIENCE = 280


@dataclasses.dataclass
class Case:
    outcome: str  # passed, failed, error, skipped or xfailed
    message: str = ""
    text: str = ""
    properties: dict = dataclasses.field(default_factory=dict)
    classname: str = ""

    @property
    def first_line(self):
        return self.text.strip().partition("\n")[0]


@dataclasses.dataclass
class Run:
    code: int
    output: str
    cases: dict

    def __getitem__(self, name):
        """The case of that name; the combination may be left out if there is only one."""
        if name in self.cases:
            return self.cases[name]
        found = [case for key, case in self.cases.items() if key.partition("[")[0] == name]
        assert len(found) == 1, f"{len(found)} cases are named {name}:\n{self.output}"
        return found[0]

    @property
    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}

    def not_passed(self, prefix):
        """The reports of the cases whose names start so, and that did not pass."""
        cases = {name: case for name, case in self.cases.items() if name.startswith(prefix)}
        assert cases, self.output
        return {name: case.text for name, case in cases.items() if case.outcome != "passed"}


def read_junit(path):
    """Cases by name. A name that an earlier class has too is keyed `Class.name`."""
    cases = {}
    for element in ElementTree.parse(path).iter("testcase"):
        case = Case("passed")
        for tag, outcome in (("skipped", "skipped"), ("error", "error"), ("failure", "failed")):
            if (child := element.find(tag)) is not None:
                outcome = "xfailed" if child.get("type") == "pytest.xfail" else outcome
                case = Case(outcome, child.get("message", ""), child.text or "")
        case.properties = {p.get("name"): p.get("value") for p in element.iter("property")}
        name, case.classname = element.get("name", ""), element.get("classname", "")
        if name in cases:
            name = f"{case.classname.rpartition('.')[2]}.{name}"
        cases[name] = case
    return cases


def marked_line(path, test, mark="here"):
    """`file.py:N` for the first line with that comment in or after the test's definition."""
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    start = next(at for at, line in enumerate(lines) if f"def {test}(" in line)
    found = next(at for at in range(start, len(lines)) if lines[at].endswith(f"# {mark}"))
    return f"{Path(path).name}:{found + 1}"


def user_environment(**extra):
    """This process's variables, less those that address this test rather than its child."""
    private = {*LAUNCHER_ONLY_VARIABLES, "TEST_UNDECLARED_OUTPUTS_DIR", "PYTEST_CURRENT_TEST"}
    variables = {name: value for name, value in os.environ.items() if name not in private}
    search_path = [extra.pop("PYTHONPATH", None), ROOT, variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, search_path)))
    # One hash seed spares each launch a second import of torch. "" gives the default.
    return variables | {"PYTHONHASHSEED": "1"} | {name: str(value) for name, value in extra.items()}


def _run_afresh(module, args, cwd, variables, stdin, timeout):
    done = subprocess.run(
        [sys.executable, "-m", module, *args],
        cwd=cwd,
        env=variables,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )
    return done.returncode, done.stdout


def _can_be_forked(env):
    """Whether a process that has imported torch can still take these variables."""
    folders = filter(None, str(env.get("PYTHONPATH", "")).split(os.pathsep))
    acts_at_start = any(Path(folder, "sitecustomize.py").exists() for folder in folders)
    return not acts_at_start and not any(map(_READ_AT_START.match, env))


def _slow_imports(args):
    """What the repository's files among the arguments would import, in each process of the run."""
    paths = [each for each in args if isinstance(each, Path) and each.is_relative_to(ROOT)]
    files = [file for path in paths for file in (path, *path.glob("*.py")) if file.is_file()]
    needs_dynamo = any(_NEEDS_DYNAMO.search(file.read_text("utf-8")) for file in files)
    return ("torch._dynamo",) if needs_dynamo else ()


def run_module(module, *args, cwd=None, env=None, stdin="", preload=()):
    env, preload = env or {}, preload or _slow_imports(args)
    if module == "disttest" and not any(_NEEDS_PLUGINS.match(str(each)) for each in args):
        env = NO_OTHER_PLUGINS | env
    with tempfile.TemporaryDirectory() as scratch:
        xml = Path(env.get("XML_OUTPUT_FILE", Path(scratch, "junit.xml")))
        xml_option = [] if "XML_OUTPUT_FILE" in env else [f"--junitxml={xml}"]
        no_cache = [] if cwd else ["-p", "no:cacheprovider"]
        args = [*xml_option, *no_cache, *map(str, args)]
        where = (cwd or scratch, user_environment(**env), stdin, PATIENCE)
        if module == "disttest" and _can_be_forked(env):
            code, output = fork_server.run(module, args, *where, user_environment(), preload)
        else:
            code, output = _run_afresh(module, args, *where)
        return Run(code, output, read_junit(xml) if xml.exists() else {})


def run_disttest(*args, **options):
    """Runs `python -m disttest ARGS`, in an empty folder unless `cwd` is given.

    To save CPU time it is forked from a process that has torch, and loads no other pytest plugin.
    To start it as a user would, give `env` an empty PYTHONHASHSEED. For the plugins, give it an
    empty PYTEST_DISABLE_PLUGIN_AUTOLOAD.
    """
    return run_module("disttest", *args, **options)
