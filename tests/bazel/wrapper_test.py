"""tools/bazel, with small scripts in the place of Bazel and the conda clients."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[2]
WRAPPER = ROOT / "tools" / "bazel"
VERSION = (ROOT / ".bazelversion").read_text().strip()
UTILITIES = ["bash", "cp", "flock", "mkdir", "readlink", "rm", "sed", "touch"]


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def fake_bazel(path, label, version=VERSION):
    return script(
        path,
        f'[ "$*" = --version ] && echo "bazel {version}" && exit\n'
        f"printf '%s\\n' {label} \"$@\"; exit 3",
    )


def fake_conda_package(prefix):
    script(prefix / "bin" / "bazel", "echo 'this script splits arguments'; exit 1")
    fake_bazel(prefix / "bin" / "bazel-real", "conda", f"{VERSION}- (@non-git)")
    (prefix / "share" / "bazel" / "install" / "key").mkdir(parents=True)


class Machine:
    """A PATH with only the basic utilities, and an empty home whose name has a space."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir()
        for name in UTILITIES:
            (self.bin / name).symlink_to(shutil.which(name))
        self.variables = {"PATH": str(self.bin), "HOME": str(folder / "my home")}
        self.prefix = folder / "my home" / ".cache" / "disttest" / f"bazel-{VERSION}"
        fake_conda_package(folder / "package")

    def add_client(self, name="micromamba", midway=""):
        script(
            self.bin / name,
            f'echo "$*" >> {self.folder}/installs\n'
            'while [ "$1" != --prefix ]; do shift; done\n'
            '[ -e "$2" ] && echo "the prefix exists" && exit 1\n'
            f'cp -r {self.folder}/package "$2"\n{midway}',
        )

    @property
    def installs(self):
        log = self.folder / "installs"
        return log.read_text().splitlines() if log.exists() else []

    def start(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([WRAPPER, *args], env=self.variables, cwd=self.folder, **pipes)

    def run(self, *args):
        process = self.start(*args)
        output, errors = process.communicate(timeout=120)
        return process.returncode, output.splitlines(), errors.splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_bazelisk_s_choice_is_run_with_arguments_and_exit_code_intact(machine):
    machine.variables["BAZEL_REAL"] = str(fake_bazel(machine.folder / "real", "chosen"))
    args = ["test", "--test_arg=a  b", "", "*"]
    assert machine.run(*args) == (3, ["chosen", *args], [])


def test_a_matching_bazel_on_path_is_used(machine):
    machine.add_client()
    fake_bazel(machine.bin / "bazel", "host")
    assert machine.run("info")[1] == ["host", "info"]
    assert machine.installs == []


def test_bazelisk_on_path_does_not_call_the_wrapper_back(machine):
    real = fake_bazel(machine.folder / "real", "through-bazelisk")
    script(
        machine.bin / "bazel", f'[ -n "$BAZELISK_SKIP_WRAPPER" ] && exec {real} "$@"; echo looped'
    )
    assert machine.run("info")[1] == ["through-bazelisk", "info"]


def test_a_conda_bazel_on_path_keeps_spaces(machine):
    machine.variables["PATH"] += f":{machine.folder}/package/bin"
    script(machine.folder / "package" / "bin" / "bazel", f"echo 'bazel {VERSION}- (@non-git)'")
    assert machine.run("a b")[1][::3] == ["conda", "a b"]


@pytest.mark.parametrize("other", ["8.1.0", f"{VERSION}0", f"{VERSION}rc1"])
def test_another_version_is_passed_over(machine, other):
    machine.add_client()
    fake_bazel(machine.bin / "bazel", "host", other)
    assert machine.run("info")[1][0] == "conda"


def test_the_wrapper_on_path_does_not_find_itself(machine):
    machine.add_client()
    (machine.bin / "bazel").symlink_to(WRAPPER)
    assert machine.run("info")[1][0] == "conda"


@pytest.mark.parametrize("client", ["micromamba", "mamba", "conda"])
def test_it_installs_once_from_conda_forge_alone(machine, client):
    machine.add_client(client)
    expected = [
        "conda",
        f"--install_base={machine.prefix}/share/bazel/install/key",
        f"--server_javabase={machine.prefix}/lib/jvm",
        "run",
        "a b",
    ]
    assert machine.run("run", "a b")[:2] == (3, expected)
    assert machine.run("run", "a b") == (3, expected, [])
    (install,) = machine.installs
    assert install.endswith(f"--override-channels --channel conda-forge bazel=={VERSION}")


def test_with_nothing_to_install_with_it_says_so_in_two_lines(machine):
    code, output, errors = machine.run("info")
    assert (code, output, len(errors)) == (127, [], 2)
    assert "Bazelisk" in errors[1] and "micromamba" in errors[1]


@pytest.mark.parametrize("ending", ["exit 1", "kill -KILL $PPID"])
def test_a_broken_install_is_not_used_and_is_redone(machine, ending):
    machine.add_client(midway=ending)
    code, output, _ = machine.run("info")
    assert code != 0 and output == []
    machine.add_client()
    assert machine.run("info")[1][0] == "conda"
    assert len(machine.installs) == 2


def test_runs_that_start_during_an_install_wait_for_it(machine):
    started, go_on = machine.folder / "started", machine.folder / "go_on"
    os.mkfifo(started)
    os.mkfifo(go_on)
    machine.add_client(midway=f"echo > {started}; read _ < {go_on}")
    first = machine.start("info")
    started.read_text()

    (machine.bin / "flock").unlink()
    script(machine.bin / "flock", f'echo > {started}; exec {shutil.which("flock")} "$@"')
    second = machine.start("info")
    started.read_text()
    go_on.write_text("\n")

    for process in (first, second):
        assert process.communicate(timeout=120)[0].startswith("conda\n")
    assert len(machine.installs) == 1
