"""torch's MultiProcContinuousTest."""

import unittest

from bodies import SIZE, TESTS
from torch.testing._internal import common_distributed


class Tests(common_distributed.MultiProcContinuousTest):
    world_size = SIZE

    @classmethod
    def backend_str(cls, *_) -> str:
        return "gloo"


for name, body in TESTS.items():
    setattr(Tests, name, lambda self, body=body: body())

if __name__ == "__main__":
    unittest.main()
