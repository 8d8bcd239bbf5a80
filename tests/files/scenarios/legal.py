"""Correct uses of files that look like races."""

import concurrent.futures
import contextlib
import copy
import fcntl
import glob
import gzip
import logging
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

from disttest._rank.exceptions import origin_of
from tests.files.scenarios.races import in_turn  # noqa: F401

pytestmark = pytest.mark.distributed(world_size=3)
WAYS = {}


def way(function):
    WAYS[function.__name__] = function


@way
def barrier(world):
    dist.barrier()


@way
def broadcast(world):
    dist.broadcast_object_list([0], src=0)


@way
def asynchronous(world):
    dist.all_reduce(torch.ones(1), async_op=True).wait()


@way
def future(world):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


@way
def backward(world):
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()


@way
def relay(world):
    if world.rank > 0:
        dist.recv(torch.ones(1), None if world.rank == 1 else 1)
    if world.rank < 2:
        dist.send(torch.ones(1), world.rank + 1)


@way
def new_groups(world):
    dist.new_group([0, 1])
    dist.new_group([1, 2])


@way
def store_key(world):
    store = dist.FileStore(str(world.tmp_path / "store"), world.size)
    if world.rank == 0:
        dist.PrefixStore("job", store).set("ready", "")
    store.get("job/ready")


@way
def store_count(world):
    store = dist.FileStore(str(world.tmp_path / "store"), world.size)
    store.add("arrived", 1)
    while store.add("arrived", 0) < world.size:
        time.sleep(0.001)


@way
def store_check(world):
    store = dist.FileStore(str(world.tmp_path / "store"), world.size)
    if store.add("arrived", 1) == world.size:
        store.set("all", "")
    while not store.check(["all"]):
        time.sleep(0.001)


@way
def flag(world):
    if world.rank == 0:
        (world.tmp_path / "ready").touch()
    while not (world.tmp_path / "ready").exists():
        pass


@way
def flags_in_a_helper(world):
    def wait_until(condition):
        for _ in range(100_000):
            if condition():
                return
            time.sleep(0.001)

    (world.tmp_path / f"{world.rank}.done").write_text("")
    wait_until(lambda: len(list(world.tmp_path.glob("*.done"))) == world.size)


@way
def flag_found_by_its_name(world):
    if world.rank == 0:
        (world.tmp_path / "ready").touch()
    while not glob.glob(f"{world.tmp_path}/ready"):
        time.sleep(0.001)


@way
def content(world):
    if world.rank == 0:
        (world.tmp_path / "state").write_text("ready")
    while True:
        with contextlib.suppress(FileNotFoundError):
            if (world.tmp_path / "state").read_text() == "ready":
                break


@pytest.mark.parametrize("name", WAYS)
def test_order(world, name):
    if world.rank == 0:
        (world.tmp_path / "step").mkdir()
        torch.save(1, world.tmp_path / "step" / "model.pt")
    WAYS[name](world)
    torch.save(torch.load(world.tmp_path / "step" / "model.pt"), world.tmp_path / f"{world.rank}")


def test_order_through_subgroups(world):
    groups = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    if world.rank == 0:
        (world.tmp_path / "data").write_text("text")
    for at, group in enumerate(groups):
        if world.rank - at in (0, 1):
            dist.barrier(group)
    (world.tmp_path / "data").read_text()


def test_polling_for_the_file_itself(world):
    if world.rank == 0:
        (world.tmp_path / "data").write_text("text")
    while not os.path.exists(world.tmp_path / "data"):
        time.sleep(0.001)
    (world.tmp_path / "data").read_text()


def test_all_make_the_folder(world):
    (world.tmp_path / "a" / "b").mkdir(parents=True, exist_ok=True)
    os.makedirs(world.tmp_path / "c" / str(world.rank))
    if not os.path.isdir(world.tmp_path / "d"):
        os.makedirs(world.tmp_path / "d", exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (world.tmp_path / "e").mkdir()
    for name in ("a", "a/b", "c", "d", "e"):
        torch.save(world.rank, world.tmp_path / name / f"{world.rank}.pt")


def test_looking_for_a_checkpoint_to_resume_from(world):
    if world.rank == 0:
        (world.tmp_path / "saved").mkdir()
    assert not [*glob.glob(f"{world.tmp_path}/saved/*"), *world.tmp_path.glob("saved/*")]


@pytest.mark.parametrize("by", ["pattern", "filter", "barrier", "lazy glob"])
def test_a_glob_beside_the_files_of_others(world, in_turn, by):  # noqa: F811
    folder, own = world.tmp_path, world.tmp_path / f"{world.rank}.json"
    lazy = glob.iglob(f"{folder}/*.json") if by == "lazy glob" and world.rank == 0 else ()
    with in_turn():
        own.write_text("1")
        if by == "filter" or (world.rank == 0 and by == "pattern"):
            found = folder.glob("0*.json" if by == "pattern" else "*.json")
            assert [each.read_text() for each in found if each == own] == ["1"]
    dist.barrier()
    if world.rank == 0:
        found = [each for each in lazy if each == str(own)] or folder.glob("*.json")
        assert all(Path(each).read_text() for each in found)


def pick_by_rank(folder, rank):
    names = glob.glob(f"{folder}/*.json")
    return [Path(each).read_text() for each in names if each.endswith(f"{rank}.json")]


def pick_from_a_listing(folder, rank):
    for each in folder.iterdir():
        if each.name != f"{rank}.json":
            continue
        yield each.read_text()


def pick_from_a_walk(folder, rank):
    for root, _, names in os.walk(folder):
        yield from (Path(root, each).read_text() for each in names if each == f"{rank}.json")


def show_the_listing(folder, rank):
    print(os.listdir(folder))
    return [(folder / f"{rank}.json").read_text()]


def list_for_another_kind(folder, rank):
    return [each.read_text() for each in folder.iterdir() if each.name.startswith("config")]


@pytest.mark.parametrize(
    "read",
    [pick_by_rank, pick_from_a_listing, pick_from_a_walk, show_the_listing, list_for_another_kind],
)
def test_one_rank_looks_among_the_files_of_all(world, in_turn, read):  # noqa: F811
    with in_turn():
        for name in [world.rank, *["config"] * (world.rank == 0)]:
            (world.tmp_path / f"{name}.json").write_text("1")
        if world.rank == 0:
            assert list(read(world.tmp_path, world.rank)) == ["1"]


def test_a_reader_takes_the_latest_that_is_there(world, in_turn):  # noqa: F811
    for step in range(2):
        if step:
            dist.barrier()
        with in_turn([1, 2, 0]) if step else contextlib.nullcontext():
            if world.rank == 0:
                torch.save(step, world.tmp_path / "part")
                os.replace(world.tmp_path / "part", world.tmp_path / f"{step}.pt")
            elif step:
                assert torch.load(max(each for each in world.tmp_path.glob("*.pt"))) == 0


def test_all_write_the_same(world):
    (link := world.tmp_path / str(world.rank)).symlink_to(".")
    link.replace(world.tmp_path / "latest")
    torch.save({"weight": torch.ones(3)}, world.tmp_path / "model.pt")
    torch.save({"weight": torch.ones(3)}, world.tmp_path / "modèle.pt")
    (world.tmp_path / "config").write_text("text" * 9000)
    shutil.copyfile(__file__, world.tmp_path / "source.py")


def test_logs(world):
    logger = logging.Logger("training")
    logger.addHandler(handler := logging.FileHandler(world.tmp_path / "log"))
    logger.warning("rank %d", world.rank)
    with gzip.open(world.tmp_path / "log.gz", "ab") as log:
        log.write(bytes([world.rank]))
    dist.barrier()
    logger.warning("done")
    dist.barrier()
    (world.tmp_path / "log").read_text()
    handler.close()


def test_a_file_that_stays_open(world):
    with open(world.tmp_path / f"{world.rank}.csv", "w") as file:
        for step in range(3):
            print(step, file=file, flush=True)
            dist.barrier()
            assert len((world.tmp_path / "0.csv").read_text().split()) == step + 1
            dist.barrier()


def count_up(path):
    path.write_text(str(int(path.read_text()) + 1 if path.exists() else 1))


def test_flock(world):
    with open(world.tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(os.getpid(), file=lock, flush=True)
        count_up(world.tmp_path / "count")


@pytest.mark.parametrize("kind", ["FileLock", "SoftFileLock"])
def test_filelock(world, kind):
    import filelock

    for _ in range(3):
        with getattr(filelock, kind)(world.tmp_path / "lock").acquire(poll_interval=0.001):
            count_up(world.tmp_path / "count")


def test_a_folder_as_a_lock(world):
    while True:
        with contextlib.suppress(FileExistsError):
            (world.tmp_path / "lock").mkdir()
            break
    count_up(world.tmp_path / "count")
    (world.tmp_path / "lock").rmdir()


def test_a_cache_of_ones_own(world):
    if not (cache := world.tmp_path / "tokens.pt").exists():
        torch.save(torch.arange(4), own := world.tmp_path / f"tokens.{world.rank}")
        os.replace(own, cache)
    torch.load(cache)


def test_temporary_files(world, tmp_path):
    (tmp_path / "own").write_text(str(world.rank))
    with tempfile.TemporaryDirectory(dir=world.tmp_path) as folder:
        numpy.save(f"{folder}/array.npy", numpy.ones(world.rank))
    for make in (tempfile.NamedTemporaryFile, tempfile.TemporaryFile):
        with make("w", dir=world.tmp_path) as file:
            file.write(str(world.rank))
    with open(os.devnull, "w") as nothing:
        nothing.write(str(world.rank))


def test_imports(world, monkeypatch):
    if world.rank == 0:
        (world.tmp_path / "made_here.py").write_text("VALUE = 1")
    dist.barrier()
    monkeypatch.syspath_prepend(world.tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert __import__("made_here").VALUE == 1


def test_a_thread_saves(world):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(torch.save, 1, world.tmp_path / str(world.rank)).result()
    dist.barrier()
    torch.load(world.tmp_path / "0")


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    dist.broadcast_object_list(paths := [tmp_path_factory.mktemp("lasting") / "file"])
    return paths[0]


@pytest.mark.parametrize("writer", [0, 1])
def test_earlier_tests(world, lasting, writer):
    if world.rank == writer:
        lasting.write_text(str(writer))


def test_the_functions_behave_as_before(world):
    class Holder:
        stat, open = os.stat, open

    path = world.tmp_path / str(world.rank)
    Holder().open(file=path, mode="wb").write(b"never closed")
    assert Holder().stat(path=path).st_size == 12
    open(path, "wb", buffering=0).write(b"raw")  # noqa: SIM115
    assert path.read_bytes() == b"raw"
    assert pickle.loads(pickle.dumps(open)) is copy.deepcopy(open) is open
    assert os.stat in os.supports_follow_symlinks and os.listdir() == os.listdir(".")
    assert shutil.rmtree.avoids_symlink_attacks
    for bad, error in ((None, TypeError), ("\0", ValueError), (world.tmp_path, IsADirectoryError)):
        with pytest.raises(error):
            open(bad, "w")  # noqa: SIM115


def test_an_error_of_open_is_the_tests_own(world):
    with pytest.raises(FileNotFoundError) as raised:
        (world.tmp_path / "missing").read_text()
    assert origin_of(raised.value).name == "OWN"  # One of the backend's could be excused.


def test_hang_beside_a_thread_with_a_file(world):
    def idle(file, stat=os.stat):
        threading.Event().wait()

    log = open(world.tmp_path / str(world.rank), "w")  # noqa: SIM115
    threading.Thread(target=idle, args=(log,), daemon=True).start()
    dist.recv(torch.ones(1), (world.rank + 1) % world.size)


def test_looks_that_guard_nothing_shared(world):
    shared, own = world.tmp_path / "shared", world.tmp_path / "ranks" / str(world.rank)
    if not shared.exists() and world.rank == 0:
        shared.mkdir()
    if not os.path.exists(own):
        os.makedirs(own)
    if not os.path.exists(world.tmp_path / "tolerant"):
        os.makedirs(world.tmp_path / "tolerant", exist_ok=True)
    (world.tmp_path / "flag").touch()
    (world.tmp_path / "flag").read_text()


def test_resolving_a_path_that_another_rank_makes(world):
    if world.rank == 0:
        (world.tmp_path / "out").mkdir()
    assert (world.tmp_path / "out").resolve().parent.exists()


def test_all_write_the_same_table(world):
    numpy.savetxt(world.tmp_path / "scores", [1, 2])
    dist.barrier()
    assert numpy.loadtxt(world.tmp_path / "scores").tolist() == [1, 2]


def test_all_empty_a_file_and_then_one_fills_it(world):
    for text in ("", "text"):
        if world.rank == 0 or not text:
            (world.tmp_path / "log").write_text(text)
        dist.barrier()


def load(path):
    return torch.load(path)


def test_reads_that_expect_a_missing_file(world):
    path = world.tmp_path / "cache.pt"
    try:
        load(path)
    except FileNotFoundError:
        torch.save(1, f"{path}.{world.rank}")
        os.replace(f"{path}.{world.rank}", path)


def test_retries_through_a_helper(world):
    if world.rank == 0:
        (world.tmp_path / "data").write_text("written first")
        torch.save(1, world.tmp_path / "partial")
        os.replace(world.tmp_path / "partial", world.tmp_path / "done")
    while True:
        with contextlib.suppress(FileNotFoundError):
            load(world.tmp_path / "done")
            break
    (world.tmp_path / "data").read_text()
