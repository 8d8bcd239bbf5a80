"""What a test sees of Python under this workspace's toolchain."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="describes a Bazel test")

MODULES = ["absl", "coverage", "expecttest", "numpy", "pytest", "runfiles", "torch"]


def origin(module):
    return Path(importlib.util.find_spec(module).origin)


@pytest.mark.parametrize("module", MODULES)
def test_package_is_a_bazel_input(module):
    assert origin(module).is_relative_to(os.environ["TEST_SRCDIR"])


@pytest.mark.parametrize("module", MODULES)
def test_package_has_unchecked_bytecode(module):
    header = Path(importlib.util.cache_from_source(origin(module))).read_bytes()[:8]
    assert header == importlib.util.MAGIC_NUMBER + b"\x01\x00\x00\x00"


def test_no_other_site_packages_are_seen():
    runfiles = os.environ["TEST_SRCDIR"]
    locations = [Path(found.locate_file("")) for found in importlib.metadata.distributions()]
    assert [path for path in locations if not path.is_relative_to(runfiles)] == []
    assert importlib.util.find_spec("pip") is None


def test_there_is_one_torch_and_it_is_the_locked_one():
    (torch,) = importlib.metadata.distributions(name="torch")
    assert torch.version.partition("+")[0] == "2.13.0"


def test_a_child_in_another_folder_imports_the_packages(tmp_path):
    program = "import absl, disttest, numpy, sqlite3, ssl, ctypes, lzma, bz2; print(numpy.__file__)"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert Path(printed.strip()) == origin("numpy")


def test_runfiles_are_few():
    count = sum(len(dirs + files) for _, dirs, files in os.walk(os.environ["TEST_SRCDIR"]))
    assert count < 1000
