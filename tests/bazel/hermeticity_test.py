"""What a test sees of Python under this workspace's toolchain."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import user_environment

pytestmark = pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="describes a Bazel test")

MODULES = [
    "absl",
    "coverage",
    "cryptography",
    "expecttest",
    "numpy",
    "psutil",
    "pynvml",
    "pytest",
    "runfiles",
    "torch",
    "watchfiles",
]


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


def test_a_rank_s_child_imports_the_packages_when_only_sys_path_had_them(tmp_path):
    """That is how rules_python's default bootstrap starts a target."""
    (tmp_path / "child_test.py").write_text(
        "import subprocess, sys\n"
        "def test_child():\n"
        "    subprocess.run([sys.executable, '-c', 'import absl, disttest'], check=True)\n"
    )
    main = Path("tools/private/launcher_main.py").absolute()
    bootstrap = (
        f"import runpy, sys; sys.path = {sys.path}; runpy.run_path('{main}', None, '__main__')"
    )
    variables = user_environment()
    del variables["PYTHONPATH"]
    command = [sys.executable, "-c", bootstrap, "child_test.py"]
    assert subprocess.call(command, cwd=tmp_path, env=variables) == 0


def test_runfiles_are_few():
    count = sum(len(dirs + files) for _, dirs, files in os.walk(os.environ["TEST_SRCDIR"]))
    assert count < 1000
