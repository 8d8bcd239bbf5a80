"""Barriers and their timeouts."""

from disttest.conformance import TestBarrier

__all__ = ["TestBarrier"]
