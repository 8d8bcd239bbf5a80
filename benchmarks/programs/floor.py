"""The floor: one import, a fork for each rank, one group, and no harness."""

import os
import tempfile

import torch.distributed as dist
from bodies import SIZE, TESTS

with tempfile.TemporaryDirectory() as folder:
    for rank in range(SIZE):
        if os.fork() == 0:
            code = 1
            try:
                dist.init_process_group("gloo", f"file://{folder}/s", rank=rank, world_size=SIZE)
                for test in TESTS.values():
                    test()
                code = 0
            finally:
                os._exit(code)
    codes = [os.wait()[1] for _ in range(SIZE)]
os._exit(any(codes))
