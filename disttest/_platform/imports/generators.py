"""The random generators that libraries have made for themselves, from the system's entropy."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

# NumPy takes 128 bits from the system, and nobody types a seed of half as many.
_LEAST_ENTROPY = 2**64


class Generators:
    """Those of a holder. Without new seeds, each of its forks would make the same draws."""

    def __init__(self) -> None:
        self._pythons: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._numpys: list[Any] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Around an import."""
        from numpy.random import Generator

        seed, setstate, before = random.Random.seed, random.Random.setstate, set(sys.modules)

        def seed_and_note(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            (self._pythons.add if a is None else self._pythons.discard)(generator)

        def set_and_forget(generator: random.Random, state: Any) -> None:
            setstate(generator, state)
            self._pythons.discard(generator)

        with mock.patch.multiple(random.Random, seed=seed_and_note, setstate=set_and_forget):
            yield
        for name in sys.modules.keys() - before:
            for value in list(getattr(sys.modules[name], "__dict__", {}).values()):
                if type(value) is Generator:
                    entropy = getattr(value.bit_generator.seed_seq, "entropy", None)
                    if isinstance(entropy, int) and entropy > _LEAST_ENTROPY:
                        self._numpys.append(value.bit_generator)

    def seed_again(self) -> None:
        for generator in self._pythons:
            generator.seed()
        for bits in self._numpys:
            bits.state = type(bits)().state
