"""torch.multiprocessing.spawn for each test."""

import tempfile

import torch.distributed as dist
import torch.multiprocessing
from bodies import SIZE, TESTS


def run(rank: int, name: str, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)
    TESTS[name]()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for name in TESTS:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (name, f"{folder}/store"), nprocs=SIZE)
