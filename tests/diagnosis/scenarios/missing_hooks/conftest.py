"""Gives each test new ranks, in whose torch the target of one hook is not to be found."""

import contextlib
import os
from pathlib import Path

import pytest

from disttest._torch import hooks

WANTED, TAKEN = Path(os.environ["FOLDER"], "wanted"), Path(os.environ["FOLDER"], "taken")


def rename(index):
    """torch itself goes on working, as it does when a release renames a private part."""
    row = hooks.TABLE[index]
    row.target, row.since = f"{row.target}_gone", None
    vars(row).pop("value", None)
    with TAKEN.open("a") as taken:
        print(index, file=taken)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    WANTED.write_text(str(item.callspec.params["row"]))
    return (yield)


with contextlib.suppress(FileNotFoundError):
    rename(int(WANTED.read_text()))
