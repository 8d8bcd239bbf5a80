"""torch's MultiProcessTestCase."""

import unittest
from collections.abc import Callable

import torch.distributed as dist
from bodies import SIZE, TESTS
from torch.testing._internal import common_distributed


class Tests(common_distributed.MultiProcessTestCase):
    world_size = SIZE

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def in_group(self, body: Callable[[], None]) -> None:
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=SIZE)
        body()
        dist.barrier()


for name, body in TESTS.items():
    setattr(Tests, name, lambda self, body=body: self.in_group(body))

if __name__ == "__main__":
    unittest.main()
