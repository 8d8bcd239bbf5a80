"""Seeds a rank's random generators, and tells whether the tests have drawn without seeding."""

from __future__ import annotations

import contextlib
import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy.random
import torch

from disttest._protocol import events

# A Mersenne Twister does not keep its seed. It renews its words each time it has used them all.
_WORDS = 624
_RENEWALS_FOLLOWED = 16


class Seeds:
    """The seeds of torch, NumPy and random in one rank."""

    def __init__(self, seed: int, rank: int, send: Callable[[object], None]) -> None:
        self.common = seed
        # Not their sum, or runs with neighbouring seeds would share most of their ranks' numbers.
        self.own = int(
            numpy.random.SeedSequence([seed, rank]).generate_state(1)[0] if rank else seed
        )
        self._send = send
        self._untouched: bytes | None = None
        """The state of torch's generator, while a draw from this rank's own seed would be news."""
        self._has_drawn = False
        self._queued: int | None = None

    def apply(self, is_own: bool, has_drawn: bool = False) -> None:
        """`has_drawn` if the import of the test's file has."""
        seed = self.own if is_own else self.common
        random.seed(seed)
        numpy.random.seed(seed)
        # Until CUDA starts, torch queues the call, with a stack that is slow to format.
        if torch.cuda.is_initialized() or (torch.backends.cuda.is_built() and seed != self._queued):
            torch.cuda.manual_seed_all(seed)
            self._queued = seed
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would queue more such calls.
        self._untouched = _state_of_torch() if seed != self.common else None
        self._has_drawn = has_drawn

    def report(self) -> bool:
        """Tells the controller of draws from this rank's own seed, once. Returns whether it did."""
        with contextlib.suppress(Exception):  # A test may have mocked any of the generators.
            if self._untouched is not None and (self._has_drawn or self._finds_draws()):
                self._untouched = None
                self._send(events.UnseededDraws())
                return True
        return False

    def _finds_draws(self) -> bool:
        return self._torch_has_drawn() or self._random_has_drawn() or self._numpy_has_drawn()

    def _torch_has_drawn(self) -> bool:
        on_gpus = (each for each in torch.cuda.default_generators if each.get_offset())
        if any(each.initial_seed() == self.own for each in on_gpus):
            return True
        is_own = torch.default_generator.initial_seed() == self.own
        return is_own and _state_of_torch() != self._untouched

    def _random_has_drawn(self) -> bool:
        words = random.getstate()[1]
        if words[-1] == _WORDS:  # The last is the position.
            return False
        twin = random.Random(self.own)
        return any(
            twin.getrandbits(32 * _WORDS) and twin.getstate()[1][0] == words[0]
            for _ in range(_RENEWALS_FOLLOWED)
        )

    def _numpy_has_drawn(self) -> bool:
        state = _twister(numpy.random)
        if state.get("pos", _WORDS) == _WORDS:
            return False
        twin = numpy.random.RandomState(self.own)
        return any(
            twin.bytes(4 * _WORDS) and _twister(twin)["key"][0] == state["key"][0]
            for _ in range(_RENEWALS_FOLLOWED)
        )


def _twister(generator: Any) -> Any:
    return generator.get_state(legacy=False)["state"]


def _state_of_torch() -> bytes:
    """Read from memory, since an operator would go through any mode that the test has entered."""
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)
