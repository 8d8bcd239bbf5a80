"""Two forked ranks make CALLS collectives. The peak memory of each process goes to RESULT."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist


def note_peak(pid: int) -> None:
    status = Path(f"/proc/{pid}/status").read_text()
    with open(os.environ["RESULT"], "a") as result:
        print(int(status.partition("VmHWM:")[2].split()[0]) // 1024, file=result)


def worker(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x, alone = torch.ones(1), [dist.new_group([each]) for each in range(2)][rank]
    for call in range(int(os.environ["CALLS"])):
        # gloo takes long over a call between ranks, and disttest does the same for both kinds.
        dist.all_reduce(x, dist.ReduceOp.MAX, alone if call % 10 else None)
    if rank == 0:
        note_peak(os.getpid())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(worker, (f"{folder}/store",), 2, start_method="fork")
    note_peak(os.getppid())
