"""What ranks do, and a launcher of our own: `python workers.py BODY...` forks a job for each.

After `BODY:unread` it does not look at the ranks' exit codes. A body that may end at once
begins with a barrier, or its peer could still be connecting, and fail in `init_process_group`.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


def correct(rank):
    x = torch.ones(4)
    dist.all_reduce(x, async_op=True).wait()
    assert x[0] == dist.get_world_size()


def mismatch(rank):
    print("reached the body\n", end="")
    if rank == 0:
        dist.all_reduce(torch.ones(4))  # here
    dist.barrier()


def catches_mismatch(rank):
    """As a rank that runs pytest does."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(4)) if rank == 0 else dist.broadcast(torch.ones(4), 0)  # here


def all_receive(rank):
    dist.recv(torch.ones(4), 1 - rank)  # here


def race(rank):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)
    x.mul_(2)  # here
    work.wait()


def raises(rank):
    dist.barrier()
    if rank == 1:
        raise ValueError("a <bad> batch")  # here
    dist.barrier()


def leaves_early(rank):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(4))  # here


def makes_group_alone(rank):
    dist.barrier()
    if rank == 0:
        dist.new_group([0, 1])  # here


def crashes(rank):
    dist.barrier()
    if rank == 1:
        signal.raise_signal(signal.SIGSEGV)  # here
    dist.barrier()


def sleeps(rank):
    if rank == 1:
        print("asleep", flush=True)
        threading.Event().wait()  # here
    dist.barrier()


def never_sent(rank):
    if rank == 0:
        pending = dist.irecv(torch.ones(4), 1)  # here
    dist.barrier()
    return pending if rank == 0 else None


def killed_when_done(rank):
    """As Ray ends its workers."""
    correct(rank)
    dist.barrier()
    with contextlib.suppress(RuntimeError):
        dist.barrier()
    signal.raise_signal(signal.SIGKILL)


def caught_exit(rank):
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    return never_sent(rank)


def exits(rank):
    dist.barrier()
    raise SystemExit(2)


def skipped_by_a_library(rank):
    from torch.testing._internal.common_distributed import skip_if_small_worldsize

    dist.barrier()
    os.environ.update(BACKEND="gloo", WORLD_SIZE="2")
    skip_if_small_worldsize(correct)(rank)


def exits_on_error(rank):
    dist.barrier()
    try:
        raise KeyError("caught")
    except KeyError:
        sys.exit(10)


def joins_again_alone(rank):
    """The group that it keeps has its connections open, so its peer gets no error."""
    if rank == 0:
        kept, path = dist.group.WORLD, tempfile.mktemp()
        dist.destroy_process_group()
        worker(0, lambda _: kept, path)
    dist.all_reduce(torch.ones(4))  # here


def goes_round_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model.module(torch.full([2], float(rank))).sum().backward()  # here
        optimizer.step()
    return model


def no_barrier(rank):
    dist.barrier()
    path = Path(os.environ["TMPDIR"], "checkpoint.pt")
    torch.save(torch.tensor(rank), path)  # here


def tagged(rank):
    dist.send(torch.ones(1), 1, tag=1) if rank == 0 else dist.recv(torch.ones(1), 0, tag=1)
    assert dist.get_backend() == os.environ["EXPECTED_BACKEND"]


def worker(rank, body, path, size=2):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=size)
    worker.kept = body(rank)


def unseen_worker(rank, body, path):
    if rank == 1:
        del os.environ["DISTTEST_ATTACH"]
    worker(rank, body, path)


def start(body, ranks=(0, 1), target=worker, **more):
    path = tempfile.mktemp()
    processes = [FORK.Process(target=target, args=(r, body, path), kwargs=more) for r in ranks]
    for process in processes:
        process.start()
    return processes


def wait(processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


if __name__ == "__main__":
    if attempt := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
        body = raises if attempt == "0" else correct
        worker(int(os.environ["RANK"]), body, f"{sys.argv[1]}-{attempt}")
    elif sys.argv[1] == "exit":
        worker(0, correct, tempfile.mktemp(), size=1)
        Path("written").write_text("before the exit")
        sys.exit(3)  # exits
    else:
        for name in sys.argv[1:]:
            body, _, unread = name.partition(":")
            for process in (job := start(globals()[body])):
                process.join()
            if not unread:
                wait(job)
