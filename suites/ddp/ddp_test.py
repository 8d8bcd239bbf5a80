"""DistributedDataParallel against one process."""

from disttest.conformance import TestDataParallel

__all__ = ["TestDataParallel"]
