"""Leases between real processes, on a stated list of devices."""

import multiprocessing
import os
import random

import pytest

from disttest._platform.gpu import devices, leases
from tests.support.runs import PATIENCE

DEVICES = ["GPU-aa11", "GPU-ab22", "GPU-cc33", "GPU-dd44"]
processes = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "locks").mkdir()
    monkeypatch.setenv(leases.FOLDER_VARIABLE, str(tmp_path / "locks"))
    return tmp_path / "locks"


class Holder:
    """Another process, which reports that it waits and then what it got."""

    def __init__(self, candidates, count):
        self._pipe, theirs = processes.Pipe()
        self.process = processes.Process(target=self._hold, args=(theirs, candidates, count))
        self.process.daemon = True
        self.process.start()

    @staticmethod
    def _hold(pipe, candidates, count):
        notices = ["waiting"]
        lease = leases.Lease(candidates, count, lambda: notices and pipe.send(notices.pop()))
        pipe.send(lease.devices)
        pipe.recv()
        lease.release()

    def news(self):
        assert self._pipe.poll(PATIENCE)
        return self._pipe.recv()

    def release(self):
        self._pipe.send(None)
        self.process.join()


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("2, 0", [2, 0]),
        ("GPU-dd44,1", [3, 1]),
        ("GPU-c", [2]),
        ("GPU-a", []),
        ("1,-1,2", [1]),
        ("0,9,1", [0]),
    ],
)
def test_cuda_visible_devices(setting, indices):
    variables = {devices.STATED_DEVICES_VARIABLE: ",".join(DEVICES)}
    variables |= {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    assert devices.visible(variables) == [DEVICES[index] for index in indices]


def test_a_run_waits_its_turn_and_gets_the_devices_of_one_that_dies():
    first = Holder(DEVICES, 3)
    assert first.news() == DEVICES[:3]
    second = Holder(DEVICES, 2)
    assert second.news() == "waiting"
    first.process.kill()
    assert len(second.news()) == 2
    second.release()


def test_a_small_run_does_not_overtake_a_large_one():
    first = Holder(DEVICES, 1)
    first.news()
    large = Holder(DEVICES, 4)
    assert large.news() == "waiting"
    small = Holder(DEVICES, 1)
    assert small.news() == "waiting"
    first.release()
    assert sorted(large.news()) == DEVICES
    large.release()
    assert len(small.news()) == 1
    small.release()


def test_a_run_on_other_devices_is_not_held_up():
    first = Holder(DEVICES[:1], 1)
    first.news()
    second = Holder(DEVICES[:1], 1)
    assert second.news() == "waiting"
    elsewhere = Holder(DEVICES[1:], 3)
    assert elsewhere.news() == DEVICES[1:]
    for holder in (first, elsewhere, second):
        holder.release()


def take_leases(seed, in_use):
    chance = random.Random(seed)
    for _ in range(8):
        candidates = chance.sample(DEVICES, chance.randint(1, len(DEVICES)))
        count = chance.randint(1, len(candidates))
        lease = leases.Lease(candidates, count, lambda: None)
        assert len(set(lease.devices) & set(candidates)) == count
        for device in lease.devices:
            (in_use / device).touch(exist_ok=False)
        os.sched_yield()
        for device in lease.devices:
            (in_use / device).unlink()
        lease.release()


def test_contending_runs_never_share_or_deadlock_and_leave_no_file(tmp_path, folder):
    with processes.Pool(6) as pool:
        pool.starmap_async(take_leases, [(seed, tmp_path) for seed in range(6)]).get(PATIENCE)
    assert list(folder.iterdir()) == []


def test_an_unusable_folder_is_explained(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(leases.FOLDER_VARIABLE, str(tmp_path / "file" / "locks"))
    with pytest.raises(leases.LeaseError, match="Set DISTTEST_LEASE_DIR to a writable folder"):
        leases.Lease(DEVICES, 1, lambda: None)
