"""The words for each kind of cause."""

# Each of these registers its kinds with `describe`.
from disttest._report.descriptions import (  # noqa: F401
    collectives,
    divergence,
    failures,
    hangs,
    nccl,
    silent,
)
from disttest._report.descriptions.description import describe, headline

__all__ = ["describe", "headline"]
