"""Messages from one rank to another."""

from disttest.conformance import TestPointToPoint

__all__ = ["TestPointToPoint"]
