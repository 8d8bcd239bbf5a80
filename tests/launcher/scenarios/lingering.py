"""Hangs, once each rank has descendants that try their best to stay."""

import os
import subprocess
import time

import torch.distributed as dist


def test_passes():
    pass


def test_hangs(world):
    subprocess.Popen(["sh", "-c", "trap '' INT TERM HUP; sleep 3600 & sleep 3600"])
    subprocess.run(["sh", "-c", "sleep 3600 &"], start_new_session=True, check=True)
    dist.barrier()
    if world.rank == 1:
        with open(os.environ["READY"], "w") as pipe:
            pipe.write("ready")
        time.sleep(3600)
    dist.barrier()
