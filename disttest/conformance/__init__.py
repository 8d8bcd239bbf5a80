"""The conformance cases: what a torch.distributed backend must do.

`from disttest.conformance import TestDistBackend` in a test file runs them all. Import a topic's
class instead to run only that topic.
"""

from disttest.conformance._barrier import TestBarrier as TestBarrier
from disttest.conformance._collectives import TestCollectives as TestCollectives
from disttest.conformance._ddp import TestDataParallel as TestDataParallel
from disttest.conformance._groups import TestGroups as TestGroups
from disttest.conformance._point_to_point import TestPointToPoint as TestPointToPoint

# With the topics listed too, `import *` would collect each case twice.
__all__ = ["TestDistBackend"]


class TestDistBackend(TestGroups, TestBarrier, TestPointToPoint, TestCollectives, TestDataParallel):
    """Every case of every topic."""
