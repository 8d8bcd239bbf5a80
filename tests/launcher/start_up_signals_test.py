"""A signal at any stage of start-up is reported as an interruption, also in the XML."""

import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.leftovers import assert_nothing_is_left
from tests.support.runs import PATIENCE, read_junit, user_environment

# Waits, in the first process that calls it, until the test has sent its signal.
PAUSE = """
import os

def pause():
    if os.path.exists("ready"):
        with open("go") as go:
            with open("ready", "w"):
                os.remove("ready")
            go.read()
"""
AT_IMPORT = """
import sys
from pause import pause
sys.addaudithook(lambda event, args: event == "import" and args[0] == {!r} and pause())
"""
AT_ONCE = "from pause import pause\npause()\n"
SWALLOWS = "from pause import pause\ntry:\n    pause()\nexcept BaseException:\n    {}\n"
IN_HOOK = "from pause import pause\ndef pytest_sessionstart(): pause()\n"
STAGES = {
    "launcher": ("sitecustomize.py", AT_IMPORT.format("disttest._launcher.arguments"), "addopts"),
    "torch": ("sitecustomize.py", AT_IMPORT.format("torch._C"), "option"),
    "plugin": ("plugin.py", AT_ONCE, "bazel"),
    "conftest": ("conftest.py", SWALLOWS.format("raise ImportError"), "addopts"),
    "session": ("conftest.py", IN_HOOK, "option"),
    "collection": ("other_test.py", SWALLOWS.format("pass"), "option"),
}


def start(folder, name, source, asked_by="option", ignored=()):
    """Returns once the launcher has come to the stage, with the pipe that lets it go on."""

    def prepare():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

    option = "--junitxml=out/test.xml"
    files = {
        "pause.py": PAUSE,
        "plugin.py": "",
        "some_test.py": "def test_one(): pass\n",
        "pytest.ini": f"[pytest]\naddopts = -p plugin {option * (asked_by == 'addopts')}\n",
    }
    for each, text in (files | {name: source}).items():
        (folder / each).write_text(text)
    (folder / "scratch").mkdir()
    for each in ("ready", "go"):
        os.mkfifo(folder / each)
    go = open(folder / "go", "r+b", 0)  # noqa: SIM115
    bazel = {"XML_OUTPUT_FILE": "out/test.xml"} if asked_by == "bazel" else {}
    launcher = subprocess.Popen(
        [sys.executable, "-m", "disttest", *[option] * (asked_by == "option")],
        cwd=folder,
        env=user_environment(PYTHONPATH=folder, TEST_TMPDIR=folder / "scratch", **bazel),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=prepare,
    )
    with open(os.open(folder / "ready", os.O_RDONLY | os.O_NONBLOCK)) as ready:
        assert select.select([ready], [], [], PATIENCE)[0]
    return launcher, go


@pytest.mark.parametrize(
    ("stage", "number"),
    list(zip(STAGES, [signal.SIGTERM, signal.SIGINT, signal.SIGHUP] * 2, strict=True)),
)
def test_a_signal_during_start_up(tmp_path, stage, number):
    launcher, go = start(tmp_path, *STAGES[stage])
    family = psutil.Process(launcher.pid).children(recursive=True)
    with go:
        launcher.send_signal(number)
        if stage == "launcher":  # It holds the signal back until it can report it.
            go.close()
        output, _ = launcher.communicate(timeout=PATIENCE)
    message = f"interrupted: {number.name} arrived"
    assert (launcher.returncode, output.count(f"disttest: {message}\n")) == (2, 1), output
    assert "Traceback" not in output
    cases = read_junit(tmp_path / "out/test.xml")
    assert {name: (case.outcome, case.message) for name, case in cases.items()} == {
        "session": ("error", message)
    }
    assert_nothing_is_left(family, tmp_path)


def test_a_signal_after_the_tests_keeps_their_results(tmp_path):
    source = "import os, pause\ndef pytest_sessionfinish(): os.getenv('RANK') or pause.pause()\n"
    launcher, go = start(tmp_path, "conftest.py", source)
    with go:
        launcher.terminate()
        launcher.communicate(timeout=PATIENCE)
    outcomes = {name: case.outcome for name, case in read_junit(tmp_path / "out/test.xml").items()}
    assert (launcher.returncode, outcomes) == (
        2,
        {"test_one[gloo-w2]": "passed", "session": "error"},
    )


def test_a_signal_that_is_ignored_is_not_blamed_for_a_crash(tmp_path):
    source = AT_IMPORT.format("torch._C").replace("pause())", "(pause(), os._exit(0)))\nimport os")
    launcher, go = start(tmp_path, "sitecustomize.py", source, ignored=[signal.SIGHUP])
    with go:
        launcher.send_signal(signal.SIGHUP)
    launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 3
    assert "without a result" in read_junit(tmp_path / "out/test.xml")["session"].message
