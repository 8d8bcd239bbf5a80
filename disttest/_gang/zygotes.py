"""The zygotes of a run on this host, and what they import for later ranks."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence

import pytest

from disttest._config.options import Options
from disttest._diagnosis.verdict import Verdict
from disttest._gang import import_prediction
from disttest._gang.import_times import ImportTimes
from disttest._gang.spec import GangSpec
from disttest._platform.imports.pending import PendingImports
from disttest._platform.imports.refusals import Refusals
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import Scratch
from disttest._protocol.imports import Imports, LibraryImport
from disttest._zygote.client import ZYGOTE, Zygote

_HASH_SEED_VARIABLE = "PYTHONHASHSEED"
# Each takes an interpreter that imports torch, and two are enough for the ranks to disagree.
_HASH_SEEDS = 2


class Zygotes:
    """The first zygote, and those with other hash seeds. Each starts when it is first needed."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._modules_wanted: dict[str, None] = {}
        self._libraries_wanted: dict[str, LibraryImport] = {}
        self._seeded_zygotes: list[Zygote] = []
        self._pending: PendingImports | None = None
        self._known_unsuited: set[tuple[int, str]] = set()
        self.times = ImportTimes.of(config)

    @property
    def first(self) -> Zygote:
        if ZYGOTE not in self._config.stash:
            self._config.stash[ZYGOTE] = self._spawn(Scratch.create(), {})
        return self._config.stash[ZYGOTE]

    def with_hash_seeds(self) -> Sequence[Zygote]:
        """Forks share their string hashes, so ranks differ only if their zygotes do."""
        if os.environ.get(_HASH_SEED_VARIABLE, "random") not in ("random", ""):
            return [self.first]
        while len(self._seeded_zygotes) < _HASH_SEEDS:
            seed = _hash_seed(self._options.seed, len(self._seeded_zygotes))
            zygote = self._spawn(self.first.scratch, {_HASH_SEED_VARIABLE: str(seed)})
            self._seeded_zygotes.append(zygote)
        for zygote in self._seeded_zygotes:
            zygote.import_modules(self.first.imported)
            zygote.import_libraries(self.first.libraries.values())
        return self._seeded_zygotes

    def for_gang(self, spec: GangSpec) -> Sequence[Zygote]:
        needs_hash_seeds = spec.torch_spawn or (spec.sanitize and spec.size > 1)
        zygotes = self.with_hash_seeds() if needs_hash_seeds else [self.first]
        self._read_pending()
        for zygote in zygotes:
            zygote.import_modules(self._modules_wanted)
            zygote.import_libraries(self._libraries_wanted.values())
        return zygotes

    def prepare_for(self, items: Sequence[pytest.Item]) -> None:
        was_relayed = ZYGOTE in self._config.stash
        self.times.refusals = Refusals.in_scratch(self.first.scratch.root)
        self.first.import_modules(import_prediction.lazy_imports(items))
        if not was_relayed:
            self.first.import_libraries(import_prediction.libraries_in(items))

    def note_imports(self, verdict: Verdict) -> None:
        ranks = [record.result.imports for record in verdict.records if record.result]
        self.note_imports_of(ranks, verdict.failed)

    def note_imports_of(self, ranks: Sequence[Imports], has_failed: bool = False) -> None:
        """Later gangs inherit the libraries, and the parts of torch, that these ranks imported."""
        for imports in ranks:
            self._modules_wanted.update(dict.fromkeys(imports.torch_modules))
        self.times.note_step(ranks)
        if has_failed or any(each.seconds for each in ranks):
            self._read_pending()

    def must_start_over(self, verdict: Verdict) -> bool:
        """Whether a rank has just been given a library that its own import would not have given.

        It has told its zygote, whose next ranks import that library for themselves.
        """
        names: set[tuple[int, str]] = set()  # By rank, since each host learns for itself.
        for record in verdict.records:
            if record.result is not None:
                names.update((record.rank, name) for name in record.result.imports.unsuited)
            elif self.times.refusals is not None:  # It may have died of that library.
                names.update((record.rank, name) for name in self.times.refusals.read())
        is_news = not names <= self._known_unsuited
        self._known_unsuited |= names
        return is_news

    def _read_pending(self) -> None:
        self._pending = self._pending or PendingImports(self.first.scratch.root)
        for order in self._pending.take():
            if order.package == "torch":
                self._modules_wanted[order.module] = None
                self.times.libraries.setdefault(order.module, LibraryImport(order.module))
            else:
                self._libraries_wanted.setdefault(order.module, order)
                self.times.libraries.setdefault(order.module, order)

    def _spawn(self, scratch: Scratch, variables: dict[str, str]) -> Zygote:
        self._config.add_cleanup(scratch.remove)
        try:
            zygote = Zygote.spawn(self._config, scratch, self._options.preload, variables)
        except OSError as error:
            raise InfrastructureFailure.of(error, "start the process that forks ranks") from None
        self._config.add_cleanup(zygote.close)
        return zygote


def _hash_seed(seed: int, index: int) -> int:
    """From 1, since 0 turns the hashes' randomness off."""
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest[:4]) % (2**32 - 1) + 1
