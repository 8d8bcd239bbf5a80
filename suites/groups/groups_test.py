"""Identity, and the life cycle of groups."""

from disttest.conformance import TestGroups

__all__ = ["TestGroups"]
