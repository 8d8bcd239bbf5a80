"""Broadcast, the reductions, scatter and the gathers."""

from disttest.conformance import TestCollectives

__all__ = ["TestCollectives"]
