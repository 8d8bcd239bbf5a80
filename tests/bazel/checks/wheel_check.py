"""The distribution, installed outside the checkout beside a torch that is already there."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from urllib.parse import urlparse

import pytest

from tests.bazel.checks.nested_bazel import PATIENCE, ROOT, locked_repositories
from tests.support.runs import read_junit

OFFLINE = ["--quiet", "--no-index", "--no-build-isolation"]
SAMPLE = """
import sys

import torch
import torch.distributed as dist

import disttest

def test_sum(world):
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == world.size == 2

def test_the_installed_package_is_used():
    assert disttest.__file__.startswith(sys.prefix)
"""


def run(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(git_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", "-q", urlparse(git_url).path, folder / "source")
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", folder, folder / "source")
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("environment"))


def install(source, prefix):
    """Returns the bin folder of a new environment that has disttest."""
    venv.create(prefix, symlinks=True)
    required = {
        f"locked_{name}"
        for name in ("absl", "expecttest", "numpy", "psutil", "pynvml", "pytest", "torch")
    }
    Path(sysconfig.get_path("purelib", vars={"base": prefix}), "required.pth").write_text(
        "".join(
            f"{path}/site-packages\n" for path in locked_repositories() if path.name in required
        )
    )
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin" / "python"]
    run(*pip, "install", *OFFLINE, source)
    return prefix / "bin"


def test_the_wheel_holds_the_whole_typed_package_and_nothing_else(wheel):
    assert wheel.name.startswith("torch_disttest-")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("disttest/**/*.py")}
    assert packed >= sources | {"disttest/py.typed"}
    assert [name for name in packed if not name.startswith("disttest/")] == ["disttest-attach.pth"]


@pytest.mark.parametrize("path", ["MODULE.bazel", "examples/bzlmod/MODULE.bazel", "docs/bazel.md"])
def test_the_bazel_module_has_the_wheel_s_version(wheel, path):
    stated = re.search(r'name = "disttest",\s+version = "(.*?)"', (ROOT / path).read_text("utf-8"))
    assert stated[1] == wheel.name.split("-")[1]


@pytest.mark.parametrize("program", ["disttest", "pytest"])
def test_it_runs_distributed_tests(scripts, program, tmp_path):
    (tmp_path / "sample_test.py").write_text(SAMPLE)
    command = [scripts / program] if program == "disttest" else [scripts / "python", "-m", program]
    run(*command, "sample_test.py", "--junitxml=junit.xml", cwd=tmp_path)
    cases = read_junit(tmp_path / "junit.xml")
    assert [case.outcome for case in cases.values()] == ["passed", "passed"]
    assert "test_sum[gloo-w2]" in cases


def test_a_git_url_installs_the_same_files(scripts, git_url, tmp_path):
    def files(folder):
        paths = folder.parent.glob("lib/*/site-packages/disttest/**/*.py")
        return {path.relative_to(folder.parent): path.read_bytes() for path in paths}

    from_git = install(f"git+{git_url}", tmp_path)
    assert files(from_git) == files(scripts) != {}
    run(from_git / "disttest", "--help", cwd=tmp_path)


def test_a_command_is_watched_even_if_it_replaces_pythonpath(scripts, tmp_path):
    join = "import torch.distributed as d; d.init_process_group('gloo', 'file://s', None, 1, 0)"
    python = ["env", "PYTHONPATH=.", scripts / "python", "-c", join.replace("//", f"//{tmp_path}/")]
    run(scripts / "disttest", "run", "--", *python, cwd=tmp_path)


def test_it_runs_the_conformance_suites(scripts, tmp_path):
    (tmp_path / "all_test.py").write_text("from disttest.conformance import TestDistBackend\n")
    # //suites runs the cases that spend their time waiting.
    options = ["--world-size=3", "-k", "not barrier", "--junitxml=junit.xml"]
    run(scripts / "disttest", "all_test.py", *options, cwd=tmp_path)
    outcomes = [case.outcome for case in read_junit(tmp_path / "junit.xml").values()]
    assert set(outcomes) == {"passed", "skipped"} and outcomes.count("passed") >= 45
