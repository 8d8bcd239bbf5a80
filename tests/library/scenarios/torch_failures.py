"""Provokes each real failure in forked ranks, and pickles what from_exception makes of them all.

usage: torch_failures.py OUTPUT
"""

import contextlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.nn.parallel import DistributedDataParallel

from disttest.errors import DistributedError

SHORT = timedelta(milliseconds=300)
FAILURES = {}


def failure(ranks=0, seen_on=0, **variables):
    """The function runs on that many ranks of a gloo group, or in one process with no group."""

    def register(provoke):
        FAILURES[provoke.__name__] = (provoke, ranks, seen_on, variables)

    return register


def one_line(ranks=0, seen_on=0, **provokers):
    for name, provoke in provokers.items():
        FAILURES[name] = (provoke, ranks, seen_on, {})


def ones(count=1):
    return torch.ones(count)


def init(backend="gloo", rank=0, world_size=1, **options):
    options.setdefault("init_method", f"file://{Path('own').absolute()}")
    dist.init_process_group(backend, rank=rank, world_size=world_size, **options)


def destroyed_group():
    group = dist.new_group([0])
    dist.destroy_process_group(group)
    return group


def listener():
    return socket.create_server(("127.0.0.1", 0))


def tcp_store(world_size=None, timeout=timedelta(minutes=2)):
    server = listener()
    port = server.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, world_size, True, timeout, master_listen_fd=server.detach()
    )


def impatient(store):
    store.set_timeout(SHORT)
    return store


def port_clash(**options):
    with listener() as taken:
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], 1, True, **options)


def local_function():
    def local():
        pass

    return local


def only_on(rank, call):
    if dist.get_rank() == rank:
        call()


def lone_all_reduce():
    dist.distributed_c10d._set_pg_timeout(SHORT)
    dist.all_reduce(ones())


top_level_lambda = lambda: None  # noqa: E731

one_line(
    not_initialized=lambda: dist.all_reduce(ones()),
    destroy_before_init=lambda: dist.destroy_process_group(),
    own_rank_too_high=lambda: init(rank=5, world_size=2),
    port_in_use=port_clash,
    port_in_use_without_libuv=lambda: port_clash(use_libuv=False),
    tcp_store_missing_key=lambda: impatient(tcp_store()).get("absent"),
    tcp_store_missing_ranks=lambda: tcp_store(2, timedelta(seconds=2)),
    file_store_missing_key=lambda: impatient(dist.FileStore("store")).get("absent"),
    file_store_wait=lambda: dist.FileStore("store").wait(["absent"], SHORT),
    file_store_missing_ranks=lambda: init(world_size=2, timeout=SHORT),
    nccl_not_built=lambda: init("nccl"),
    mpi_not_built=lambda: dist.init_process_group("mpi"),
    xccl_not_built=lambda: init("xccl"),
    ucc_not_built=lambda: init("ucc"),
    unknown_backend=lambda: init("bogus"),
    unknown_device_backend=lambda: init("cpu:bogus"),
    missing_variable=lambda: dist.init_process_group("gloo"),
    unknown_scheme=lambda: init(init_method="bogus://here"),
    cpu_allocation=lambda: torch.empty(2**60, dtype=torch.uint8),
    missing_file=lambda: torch.load("absent.pt"),
    other=lambda: ones(2) + ones(3),
)
one_line(
    ranks=1,
    missing_checkpoint=lambda: checkpoint.load({"x": ones()}, checkpoint_id="absent"),
    used_after_destroy=lambda: (dist.destroy_process_group(), dist.barrier()),
    second_init=init,
    sync_batch_norm_wrapped=lambda: DistributedDataParallel(torch.nn.SyncBatchNorm(2)),
    unpicklable_lock=lambda: dist.broadcast_object_list([threading.Lock()], 0),
    unpicklable_local=lambda: dist.broadcast_object_list([local_function()], 0),
    unpicklable_lambda=lambda: dist.broadcast_object_list([top_level_lambda], 0),
    destroyed_broadcast=lambda: dist.broadcast(ones(), 0, destroyed_group()),
    destroyed_get_rank=lambda: dist.get_rank(destroyed_group()),
    destroyed_get_backend=lambda: dist.get_backend(destroyed_group()),
    destroyed_twice=lambda: dist.destroy_process_group(destroyed_group()),
)
one_line(
    ranks=3,
    broadcast_root=lambda: dist.broadcast(ones(), 7),
    reduce_root=lambda: dist.reduce(ones(), 7),
    gather_root=lambda: dist.gather(ones(), None, 7),
    new_group_rank=lambda: dist.new_group([0, 7]),
    root_not_in_group=lambda: dist.broadcast(ones(), 2, dist.new_group([0, 1])),
    send_to_self=lambda: dist.send(ones(), dist.get_rank()),
    repeated_ranks=lambda: dist.new_group([0, 0]),
    all_gather_list=lambda: dist.all_gather([ones()], ones()),
    gather_list=lambda: only_on(0, lambda: dist.gather(ones(), [ones()], 0)),
    scatter_list=lambda: only_on(0, lambda: dist.scatter(ones(), [ones()], 0)),
    not_a_tensor=lambda: dist.all_reduce([1]),
    mixed_dtypes=lambda: dist.all_gather([ones().long()] * 3, ones()),
    list_element_shape=lambda: dist.all_gather([ones(2)] * 3, ones()),
    sync_batch_norm_forward=lambda: torch.nn.SyncBatchNorm(2)(torch.ones(2, 2)),
    collective_timeout=lambda: only_on(0, lone_all_reduce),
    work_timeout=lambda: only_on(0, lambda: dist.all_reduce(ones(), async_op=True).wait(SHORT)),
    monitored_barrier=lambda: only_on(0, lambda: dist.monitored_barrier(timeout=SHORT)),
    monitored_barrier_all=lambda: only_on(
        0, lambda: dist.monitored_barrier(timeout=SHORT, wait_all_ranks=True)
    ),
)


@failure(ranks=2, TORCH_DISTRIBUTED_DEBUG="DETAIL")
def shapes_at_detail():
    dist.all_reduce(ones(4 * (dist.get_rank() + 1)))


@failure(ranks=2, seen_on=1)
def ddp_parameter_shapes():
    DistributedDataParallel(torch.nn.Linear(2, 3 + dist.get_rank(), bias=False))


@failure(ranks=3, seen_on=1)
def monitored_barrier_bystander():
    if dist.get_rank() == 0:
        with contextlib.suppress(RuntimeError):
            dist.monitored_barrier(timeout=SHORT)
        os._exit(0)
    only_on(1, lambda: dist.monitored_barrier(timeout=timedelta(minutes=2)))


@failure(ranks=2)
def after_timeout():
    if dist.get_rank() == 0:
        with contextlib.suppress(RuntimeError):
            lone_all_reduce()
        dist.all_reduce(ones())


@failure(ranks=2)
def peer_died():
    only_on(1, lambda: os._exit(1))
    dist.all_reduce(ones())


@failure()
def store_went_away():
    ports, port_sender = multiprocessing.Pipe()
    if not (server := os.fork()):
        store = tcp_store()
        port_sender.send(store.port)
        port_sender.recv()
        os._exit(0)
    client = dist.TCPStore("127.0.0.1", ports.recv())
    client.add("served", 1)
    ports.send("go away")
    os.waitpid(server, 0)
    client.add("served", 1)


@failure()
def no_store_listening():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        dist.TCPStore("127.0.0.1", silent.getsockname()[1], timeout=SHORT)


@failure(GLOO_SOCKET_IFNAME="bogus0")
def bad_interface():
    init()


def run_rank(name, rank, folder, results):
    provoke, ranks, seen_on, variables = FAILURES[name]
    os.chdir(folder)
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **variables})
    dist.set_debug_level_from_env()
    outcome = None
    try:
        if ranks:
            init(rank=rank, world_size=ranks, init_method=f"file://{folder}/world")
            dist.barrier()
        provoke()
    except BaseException as exc:
        outcome = {
            "class": type(exc).__name__,
            "error": (error := DistributedError.from_exception(exc)),
            "chained": error.__cause__ is exc,
            "if_rank_1_died": DistributedError.from_exception(exc, dead_rank=1),
        }
    if rank == seen_on:
        results.send(outcome)
    results.close()
    multiprocessing.parent_process().join()  # Leaving would be a failure of its own for the peers.


def provoke_in_ranks(name):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=run_rank, args=(name, rank, folder, writer))
            for rank in range(FAILURES[name][1] or 1)
        ]
        for process in processes:
            process.start()
        writer.close()
        try:
            return reader.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: provoke_in_ranks(name) for name in FAILURES}))
