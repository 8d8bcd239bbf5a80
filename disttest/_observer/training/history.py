"""The states through which a model's weights have gone, in bounded memory."""

from __future__ import annotations

import zlib

import torch

from disttest._protocol.training import Weights
from disttest._torch import training

MOST_STATES = 4096
_RECENT = 64
# Reading a checksum waits for its GPU, so they are read this many at a time.
_MOST_UNREAD = 32


class History:
    """The states in order. Once there are too many, a state's checksum decides if it stays.

    So ranks keep the same ones, even if they count their steps differently.
    """

    def __init__(self) -> None:
        self._states: dict[int, Weights] = {}
        self._unread: list[tuple[torch.Tensor, Weights]] = []
        self._latest: int | None = None
        self._stride = 1

    def add(self, checksum: torch.Tensor, weights: Weights) -> None:
        self._unread.append((checksum, weights))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def states(self) -> tuple[Weights, ...]:
        self._read()
        return tuple(self._states.values())

    @training.unobserved()
    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for checksum, weights in unread:
            value = int(checksum)
            if value == self._latest:
                last = next(reversed(self._states))
                self._states[last] = self._states[last]._replace(until=weights.until)
                continue
            self._latest = value
            while value in self._states:  # A return to old weights, as from a checkpoint.
                value = hash((value,))
            self._states[value] = weights._replace(checksum=value)
        if len(self._states) > MOST_STATES:
            self._thin_out()

    def _thin_out(self) -> None:
        values = list(self._states)
        kept = values[_RECENT:-_RECENT]
        while (
            len(kept := [each for each in kept if _is_kept(each, self._stride)]) > MOST_STATES / 2
        ):
            self._stride *= 2
        self._states = {
            each: self._states[each] for each in (*values[:_RECENT], *kept, *values[-_RECENT:])
        }


def _is_kept(checksum: int, stride: int) -> bool:
    return zlib.crc32(checksum.to_bytes(8, signed=True)) % stride == 0
