"""Runs real Bazel for a check, in an output base of its own."""

import contextlib
import dataclasses
import functools
import json
import shlex
import subprocess
from pathlib import Path

import psutil

ROOT = Path(__file__).absolute().parents[3]
WRAPPER = ROOT / "tools" / "bazel"
# Only a guard against a hung run; no check depends on its value.
PATIENCE = 600
BUILD_FLAGS = [
    "--symlink_prefix=/",
    # A sandbox's own /tmp would hide a checkout or a cache that lies in the real one.
    "--sandbox_add_mount_pair=/tmp",
]


@dataclasses.dataclass
class Invocation:
    code: int
    output: str
    events: list

    def results(self, label):
        """Bazel's record of each shard of one test."""
        return [
            event["testResult"]
            for event in self.events
            if "testResult" in event and event["id"]["testResult"]["label"] == label
        ]

    def statuses(self, label):
        return [result["status"] for result in self.results(label)]


@dataclasses.dataclass
class Bazel:
    workspace: Path
    scratch: Path
    flags: list
    """Given to every command that builds."""

    def command(self, name, *args):
        # The server leaves by itself if the check is killed.
        startup = [f"--output_base={self.scratch / 'base'}", "--max_idle_secs=120"]
        startup.append("--host_jvm_args=-XX:TieredStopAtLevel=1")  # As in .bazelrc.
        flags = {"clean": [], "query": self.flags}.get(name, [*self.flags, *BUILD_FLAGS])
        return [str(word) for word in (WRAPPER, *startup, name, *flags, *args)]

    def __call__(self, name, *args):
        events = self.scratch / "events.json"
        events.write_text("")
        done = subprocess.run(
            self.command(name, f"--build_event_json_file={events}", "--noshow_progress", *args),
            cwd=self.workspace,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=PATIENCE,
        )
        lines = events.read_text("utf-8").splitlines()
        return Invocation(done.returncode, done.stdout, [json.loads(line) for line in lines])

    @property
    def out(self):
        (folder,) = self.scratch.glob("base/execroot/*/bazel-out")
        return folder

    def logs(self, label):
        """The folder of one test's logs."""
        (folder,) = self.out.glob("*/testlogs/" + label.removeprefix("//").replace(":", "/"))
        return folder


def rerun_arguments(run):
    """What follows `bazel` in the last rerun line of a failed run."""
    return shlex.split(run.output.rpartition("Rerun: bazel ")[2].partition("\n")[0])


def offline_flags():
    """For another workspace: the stand-ins for the rule sets that it would download."""
    stand_ins = (ROOT / "third_party" / "offline").iterdir()
    flags = [f"--override_repository={path.name}={path}" for path in stand_ins]
    return [*flags, "--noenable_bzlmod", "--experimental_repository_disable_download"]


@contextlib.contextmanager
def bazel_in(workspace, scratch, flags=()):
    bazel = Bazel(workspace, scratch, list(flags))
    try:
        yield bazel
    finally:
        # Not `bazel shutdown`, which would wait for a command that has hung.
        for pid_file in scratch.glob("base/server/server.pid.txt"):
            with contextlib.suppress(psutil.NoSuchProcess):
                server = psutil.Process(int(pid_file.read_text()))
                if f"--output_base={scratch / 'base'}" in server.cmdline():
                    server.kill()


@functools.cache
def locked_repositories():
    """The interpreter and the packages that the checkout's own Bazel has fetched."""
    subprocess.run([ROOT / ".ci" / "environment"], check=True)
    external = (ROOT / "build" / "ci" / "external").resolve()
    return [path.parent for path in external.glob("locked_*/BUILD.bazel")]


def bazel_in_this_workspace(scratch, flags=()):
    reuse = [f"--override_repository={path.name}={path}" for path in locked_repositories()]
    return bazel_in(ROOT, scratch, [*reuse, *flags])
