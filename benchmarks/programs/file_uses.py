"""Prints the CPU microseconds that each use of a file takes in rank 0."""

import os
import time

import torch
import torch.distributed as dist

COUNT = int(os.environ.get("COUNT", "3000"))


def report(name, action, count=COUNT):
    start = time.process_time()
    for _ in range(count):
        action()
    if dist.get_rank() == 0:
        with open(os.environ["RESULTS"], "a") as results:
            print(f"{name}: {(time.process_time() - start) / count * 1e6}", file=results)


def read(path):
    with open(path, "rb") as file:
        file.read()


def test_uses(world):
    path, weights = world.tmp_path / str(world.rank), torch.ones(10_000_000)
    report("write a small file", lambda: path.write_bytes(b"text"))
    report("read a new file", lambda: read(path))
    report("read a file of a data set", lambda: read(__file__), 10 * COUNT)
    report("all_reduce", lambda: dist.all_reduce(weights[:1]))
    report("all_reduce and write", lambda: (dist.all_reduce(weights[:1]), path.write_bytes(b"")))
    report("torch.save of 10 million parameters", lambda: torch.save(weights, path), 5)
