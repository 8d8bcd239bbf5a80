import shutil
import subprocess

import pytest

from tests.bazel.checks.nested_bazel import ROOT


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    """A git repository of the checkout as it stands, uncommitted changes included."""
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in ("init -q -b main", "add .", "commit -q -m snapshot"):
        subprocess.run([*git, *command.split()], cwd=copy, check=True)
    return copy.as_uri()
