"""Checks that a run has left no process and no temporary file."""

import psutil

from tests.support.runs import PATIENCE


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


def assert_all_end(family):
    for _ in range(PATIENCE):
        if not living(family):
            break
        psutil.wait_procs(living(family), timeout=0.1)
    assert living(family) == []


def assert_nothing_is_left(family, tmp_path):
    assert_all_end(family)
    assert list((tmp_path / "scratch").iterdir()) == []
