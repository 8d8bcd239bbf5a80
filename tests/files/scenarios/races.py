"""Races on files. `# use` and `# change` are the two lines to name.

`in_turn` makes each program run in its lucky order, by a means that disttest cannot see.
"""

import bz2
import contextlib
import glob
import json
import os
import posix
import shutil
import tarfile
import time

import numpy
import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def folder(world):
    return world.tmp_path


@pytest.fixture
def in_turn(world):
    @contextlib.contextmanager
    def in_turn(order=range(world.size)):
        before = [None, *order][list(order).index(world.rank)]
        while before is not None and not posix.access(f"{world.tmp_path}/done{before}", os.F_OK):
            time.sleep(0.001)
        yield
        posix.mkdir(f"{world.tmp_path}/done{world.rank}")

    return in_turn


def test_folder_made_by_one(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            (folder / "step").mkdir()  # change
        else:
            torch.save(1, folder / "step" / f"{world.rank}.pt")  # use


def test_folder_made_too_late(world, folder, in_turn):
    with contextlib.ExitStack() as stack:
        stack.enter_context(in_turn([1, 0]))
        if world.rank == 0:
            (folder / "step").mkdir()  # change
        else:
            stack.callback(posix.mkdir, f"{folder}/done1")
            torch.save(1, folder / "step" / "1.pt")  # use
    dist.barrier()


def test_merged_before_all_have_written(world, folder, in_turn):
    with in_turn():
        (folder / f"{world.rank}.json").write_text("1")  # change
        if world.rank == 0:
            [each.read_text() for each in folder.glob("*.json")]  # use


def test_merged_from_folders_too_soon(world, folder, in_turn):
    with in_turn():
        (own := folder / str(world.rank)).mkdir()
        torch.save(1, own / "loss")  # change
        if world.rank == 0:
            [torch.load(each) for each in sorted(glob.glob(f"{folder}/*/loss"))]  # use


def test_merged_from_a_tree_too_soon(world, folder, in_turn):
    with in_turn():
        (folder / f"{world.rank}.json").write_text("1")  # change
        if world.rank == 0:
            [each.read_text() for each in folder.rglob("*.json")]  # use


def test_merged_from_a_listing_too_soon(world, folder, in_turn):
    (folder := folder / "out").mkdir(exist_ok=True)
    with in_turn():
        (folder / f"rank{world.rank}.json").write_text("1")  # change
        if world.rank == 0:
            names = sorted(os.listdir(folder))  # use
            for name in names:
                if name.startswith("rank"):
                    (folder / name).read_text()


def test_merged_from_listed_folders_too_soon(world, folder, in_turn):
    with in_turn():
        (own := folder / "out" / str(world.rank)).mkdir(parents=True)
        torch.save(1, own / "loss")  # change
        if world.rank == 0:
            [torch.load(each / "loss") for each in (folder / "out").iterdir()]  # use


def test_merged_by_a_walk_too_soon(world, folder, in_turn):
    with in_turn():
        (own := folder / "out" / str(world.rank)).mkdir(parents=True)
        torch.save(1, own / "loss")  # change
        if world.rank == 0:
            for root, _, names in os.walk(folder / "out"):  # use
                for name in names:
                    torch.load(os.path.join(root, name))


def test_archived_before_all_have_saved(world, folder, in_turn):
    (folder / "out").mkdir(exist_ok=True)
    with in_turn():
        torch.save(1, folder / "out" / f"{world.rank}.pt")  # change
        if world.rank == 0:
            with tarfile.open(folder / "out.tar", "w") as archive:
                archive.add(folder / "out")  # use


def test_copied_before_all_have_saved(world, folder, in_turn):
    (folder / "out").mkdir(exist_ok=True)
    with in_turn():
        torch.save(1, folder / "out" / f"{world.rank}.pt")  # change
        if world.rank == 0:
            shutil.copytree(folder / "out", folder / "best")  # use


def test_merged_before_all_have_renamed(world, folder, in_turn):
    with in_turn():
        (own := folder / f"{world.rank}.part").write_text("1")
        own.replace(own.with_suffix(".json"))  # change
        if world.rank == 0:
            [each.read_text() for each in folder.glob("*.json")]  # use


def test_merged_after_all_happen_to_have_renamed(world, folder, in_turn):
    with in_turn([1, 0]):
        (own := folder / f"{world.rank}.part").write_text("1")
        own.replace(own.with_suffix(".json"))  # change
        if world.rank == 0:
            [each.read_text() for each in folder.glob("*.json") if each.is_file()]  # use


def test_load_after_save(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            torch.save(1, folder / "model.pt")  # change
        elif (folder / "model.pt").exists():
            torch.load(folder / "model.pt")  # use


def test_all_save_their_own(world, folder, in_turn):
    with in_turn():
        torch.save(torch.tensor(world.rank), folder / "model.pt")  # use # change


def test_all_dump_their_own(world, folder, in_turn):
    with in_turn(), open(folder / "metrics.json", "w") as file:  # use # change
        json.dump({"loss": world.rank}, file)


def test_all_rename_their_own(world, folder):
    (own := folder / f"{world.rank}.tmp").write_text(str(world.rank))
    os.replace(own, folder / "state")  # use # change


def test_barrier_before_the_flush(world, folder, in_turn):
    with open(folder / f"{world.rank}.txt", "w") as file:
        file.write("text")
        dist.barrier()
        with in_turn():
            if world.rank == 0:
                file.flush()  # change
            else:
                (folder / "0.txt").read_text()  # use


def test_rotation_under_a_reader(world, folder, in_turn):
    (folder / "old").mkdir(exist_ok=True)
    (folder / "old" / str(world.rank)).write_text("text")
    dist.barrier()
    with in_turn([1, 0]):
        if world.rank == 0:
            shutil.rmtree(folder / "old")  # change
        else:
            (folder / "old" / "1").read_text()  # use


def test_folder_renamed_under_a_writer(world, folder, in_turn):
    (folder / "partial").mkdir(exist_ok=True)
    with in_turn([1, 0]):
        if world.rank == 0:
            (folder / "partial").rename(folder / "whole")  # change
        else:
            torch.save(1, folder / "partial" / "1.pt")  # use


def test_assertion_that_it_exists(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            torch.save(1, folder / "model.pt")  # change
        assert (folder / "model.pt").exists()  # use


def test_flag_before_the_data(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            (folder / "ready").touch()
            (folder / "data").write_text("text")  # change
        else:
            while not (folder / "ready").exists():
                time.sleep(0.01)
            (folder / "data").read_text()  # use


def test_another_key_of_a_store(world, folder, in_turn):
    store = dist.FileStore(str(folder / "store"), world.size)
    with in_turn():
        if world.rank == 0:
            store.set("started", "")
            (folder / "data").write_text("text")  # change
            store.set("written", "")
        else:
            store.wait(["started"])
            (folder / "data").read_text()  # use


def test_barrier_still_in_flight(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            (folder / "data").write_text("text")  # change
        work = dist.barrier(async_op=True)
        (folder / "data").read_text()  # use
    work.wait()


def test_in_a_training_loop(world, folder, in_turn):
    with in_turn():
        steps = [0, 1, 2]
        while steps:
            step = steps.pop()
            time.sleep(0.001)
            if world.rank == 0:
                torch.save(step, folder / "latest.pt")  # change
            torch.load(folder / "latest.pt")  # use


def test_unseen_bytes(world, folder, in_turn):
    with in_turn():
        numpy.save(folder / "order.npy", numpy.arange(9) + world.rank)


def test_failure_beside_a_cleanup(world, folder, in_turn):
    (folder / "work").mkdir(exist_ok=True)
    with in_turn([1, 0]):
        (folder / "work" / str(world.rank)).write_text("text")
    try:
        assert world.rank == 1
        dist.barrier()
    finally:
        if world.rank == 0:
            shutil.rmtree(folder / "work")


@pytest.mark.distributed(world_size=3)
def test_barrier_of_a_subgroup(world, folder, in_turn):
    pair = dist.new_group([0, 1])
    if world.rank == 0:
        (folder / "data").write_text("text")  # change
    if world.rank < 2:
        dist.barrier(pair)
    with in_turn():
        (folder / "data").read_text()  # use


@pytest.mark.distributed(backend="nccl_sim")
def test_broadcast_the_other_way(world, folder, in_turn):
    with in_turn([1, 0]):
        if world.rank == 1:
            (folder / "data").write_text("text")  # change
    dist.broadcast(torch.ones(1), src=0)
    (folder / "data").read_text()  # use


def test_all_make_it_if_it_is_missing(folder, in_turn):
    with in_turn():
        if not os.path.exists(folder / "out"):  # use
            os.makedirs(folder / "out")  # change


def test_all_remove_it_if_it_is_there(folder, in_turn):
    (old := folder / "old").mkdir(exist_ok=True)
    dist.barrier()
    with in_turn():
        if old.exists():  # use
            shutil.rmtree(old)  # change


def test_all_write_their_own_table(world, folder, in_turn):
    with in_turn():
        numpy.savetxt(folder / "scores", [world.rank])  # use, # change


def test_an_archive_is_read_too_soon(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            tarfile.TarFile(folder / "data", "w").close()  # change
        else:
            tarfile.TarFile(folder / "data").close()  # use


def test_a_compressed_file_is_read_too_soon(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            bz2.BZ2File(folder / "data", "w").close()  # change
        else:
            bz2.BZ2File(folder / "data").close()  # use


def test_all_remove_the_link_if_it_is_there(world, folder, in_turn):
    if world.rank == 0:
        (folder / "latest").symlink_to("1.pt")
    dist.barrier()
    with in_turn():
        if os.path.islink(folder / "latest"):  # use
            os.unlink(folder / "latest")  # change


def test_resolving_a_later_path_is_no_wait(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            (folder / "data").write_text("text")  # change
            (folder / "later").touch()
        else:
            for path in [folder / "later"]:
                path.resolve()
                time.sleep(0)
            (folder / "data").read_text()  # use


def test_in_a_short_while_loop(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            torch.save(1, folder / "model.pt")  # change
        names = ["model.pt"] * world.rank
        while names:
            torch.load(folder / names.pop())  # use


def test_appended_after_the_barrier(world, folder, in_turn):
    with open(folder / f"{world.rank}.txt", "a") as log:
        dist.barrier()
        with in_turn():
            print("loss", file=log, flush=True)  # change
            (folder / "0.txt").read_text()  # use


def test_download_by_one(world, folder, in_turn):
    with in_turn():
        if world.rank == 0:
            torch.hub.download_url_to_file(f"file://{__file__}", f"{folder}/data")  # change
        else:
            (folder / "data").read_text()  # use


def test_the_writer_is_slow(world, folder):
    if world.rank == 1:
        (folder / "data").read_text()  # use
    elif world.rank == 0:
        time.sleep(1)  # Longer than ranks get after other failures.
        (folder / "data").write_text("1")  # change


def test_the_folders_maker_is_slow(world, folder):
    if world.rank == 1:
        torch.save(1, folder / "step" / "1.pt")  # use
    elif world.rank == 0:
        time.sleep(1)
        (folder / "step").mkdir()  # change
