"""The job is killed in its last phase too, so no rank is left to pass."""

import pytest

from disttest import faults

REPORT = "ranks 0-1: NoSurvivor: faults.kill_job ended the test's last phase"

pytestmark = pytest.mark.distributed(phases=[2, 2])


def test_bug():
    faults.kill_job()  # BUG


def test_fixed(world):
    if world.phase == 0:
        faults.kill_job()
