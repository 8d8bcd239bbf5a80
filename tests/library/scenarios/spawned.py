"""Functions for `spawn`. Only those that need torch import it, which keeps the others quick."""

import os
import signal
import socket
import sys
import threading
import unittest
from pathlib import Path


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def _raise(exc):
    raise exc


ENDINGS = {
    "return": lambda: None,
    "hang": lambda: threading.Event().wait(),
    "key_error": lambda: {}["absent"],
    "missing_file": lambda: Path("absent").read_text(),
    "odd_exception": lambda: _raise(NeedsTwoArguments("this", "that")),
    "skip": lambda: _raise(unittest.SkipTest("not today")),
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "os_exit": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(0),
    "die_after_returning": lambda: threading.Thread(target=_die_after_main).start(),
    "unpicklable_result": threading.Lock,
}


def _die_after_main():
    threading.main_thread().join()
    os.kill(os.getpid(), signal.SIGKILL)


def end(rank, world_size, port, endings):
    return ENDINGS[endings[rank]]()


def arguments(rank, world_size, port, **kwargs):
    return rank, world_size, port, kwargs, os.getpid()


def announce_and_hang(rank, world_size, port):
    print(os.getpid(), flush=True)
    threading.Event().wait()


def _join_group(rank, world_size, port):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Left to itself the store would listen on every interface.
    server = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, world_size, rank == 0, master_listen_fd=server)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    dist.barrier()
    return dist


def sum_of_ranks(rank, world_size, port):
    import torch

    dist = _join_group(rank, world_size, port)
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total


def peer_notices_first(rank, world_size, port, folder):
    """Rank 1 is the cause, but it lets go of the group and reports only after rank 0 has."""
    dist = _join_group(rank, world_size, port)
    noticed = dist.FileStore(str(Path(folder, "noticed")))
    if rank == 0:
        try:
            dist.barrier()
        finally:
            noticed.set("noticed", "yes")
    dist.destroy_process_group()
    noticed.wait(["noticed"])
    dist.barrier()
