"""Gives each test new ranks, in whose torch the target of one hook is not to be found."""

import contextlib
import os
from pathlib import Path

import pytest

from disttest._torch import dispatcher, hooks

WANTED, TAKEN = Path(os.environ["FOLDER"], "wanted"), Path(os.environ["FOLDER"], "taken")


def rename(index):
    """torch itself goes on working, as it does when a release renames a private part."""
    row = hooks.TABLE[index]
    row.target, row.since = f"{row.target}_gone", None
    vars(row).pop("value", None)
    dispatcher.Operator.of.cache_clear()
    with TAKEN.open("a") as taken:
        print(index, file=taken)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    # Ranks run this too, and a peer that is still starting must not read an empty file.
    (draft := WANTED.with_suffix(f".{os.getpid()}")).write_text(str(item.callspec.params["row"]))
    draft.replace(WANTED)
    return (yield)


with contextlib.suppress(FileNotFoundError):
    rename(int(WANTED.read_text()))
