"""The zygotes of a run on this host, and what they import for later ranks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

import pytest

from disttest._config import hash_seeds
from disttest._config.options import Options
from disttest._diagnosis.verdict import Verdict
from disttest._gang import import_prediction
from disttest._gang.import_times import ImportTimes
from disttest._platform.imports.log import ImportLog, SlowImport
from disttest._platform.scratch import Scratch
from disttest._protocol.imports import HolderSpec, ImportPlan, Imports, LibraryImport
from disttest._zygote.client import Zygote
from disttest._zygote.standalone import Recorder, spawn


class Zygotes:
    """One zygote for each hash seed. Those that the command has not started start when needed."""

    def __init__(
        self,
        config: pytest.Config,
        scratch: Scratch,
        started: Mapping[int | None, Zygote],
        plan: ImportPlan,
        recorder: Recorder | None = None,
    ) -> None:
        self.scratch = scratch
        self.plan = plan
        self.torch_modules: dict[str, None] = {}
        self.pretended: dict[str, tuple[str, str | None]] = {}
        """By name, the values that let the controller pass for rank 0, and the earlier ones."""
        self.times = ImportTimes.of(config)
        self._config = config
        self._started = dict(started)
        self._is_relayed = bool(started)
        self._log = ImportLog(scratch.root)
        self._last_holders: dict[int | None, tuple[Zygote, HolderSpec]] = {}
        self.is_void = False
        """Whether a rank has got a library that its own import would not have given."""
        self._recorder = recorder
        # One that starts late must not have what the user's code has set since the first started.
        self._variables = dict(os.environ) if started else os.environ
        config.stash[_KEY] = self
        config.add_cleanup(self._close)

    @classmethod
    def of(cls, config: pytest.Config) -> Zygotes:
        return config.stash.get(_KEY, None) or cls(config, Scratch.create(), {}, ImportPlan())

    def for_ranks(self, options: Options, count: int) -> Sequence[Zygote]:
        """The ranks take them in turn. Forks share their string hashes, so one would not do."""
        seeds = hash_seeds.derived_from(options.seed)[:count]
        for seed in seeds:
            if seed not in self._started:
                self._started[seed] = self._spawn(options.preload, seed)
            self._started[seed].import_modules(self.torch_modules)
        return [self._started[seed] for seed in seeds]

    def hold(self, zygote: Zygote, spec: HolderSpec, is_complete: bool = True) -> HolderSpec:
        """Has the zygote get that holder ready, and returns its spec with the libraries."""
        self._last_holders[spec.rank] = zygote, spec
        spec = self.plan.add_to(spec)
        self.times.reasons |= spec.refused
        if spec.rank is not None:
            spec = dataclasses.replace(spec, libraries=tuple(map(self.in_rank, spec.libraries)))
        if spec.libraries:
            zygote.hold(spec, is_complete)
        return spec

    def hold_for_next_run(self) -> None:
        """Has the holders of the last ranks import what those ranks had to import themselves."""
        self.import_torch_modules(())
        for zygote, spec in list(self._last_holders.values()):
            self.hold(zygote, spec)
        for zygote in self._started.values():
            zygote.sweep()  # Returns when it has read those orders.

    def import_torch_modules(self, modules: Iterable[str]) -> None:
        self.torch_modules.update(dict.fromkeys(modules))
        for zygote in self._started.values():
            zygote.import_modules(self.torch_modules)

    def prepare_for(self, items: Sequence[pytest.Item], options: Options, ranks: int) -> None:
        self.for_ranks(options, ranks)
        self.import_torch_modules(import_prediction.lazy_imports(items))
        for order in () if self._is_relayed else import_prediction.libraries_in(items):
            self.plan.listed.setdefault(order.module, order)

    def note_imports(self, verdict: Verdict) -> None:
        self.note_imports_of([each.result.imports for each in verdict.records if each.result])

    def note_imports_of(self, ranks: Sequence[Imports]) -> None:
        """Later gangs inherit the libraries, and the parts of torch, that these ranks imported."""
        self.times.note_step(ranks)
        for imports in ranks:
            self.torch_modules.update(dict.fromkeys(imports.torch_modules))
            for module, reason in imports.unsuited.items():  # Another host has its own log.
                self._note_unsuited(module, reason)
        for entry in self._log.take():
            if not isinstance(entry, SlowImport):
                self.times.reasons.setdefault(entry.module, entry.reason)
                if entry.was_given:
                    self._note_unsuited(entry.module, entry.reason)
            elif entry.order.package == "torch":
                self.torch_modules[entry.order.module] = None
            else:
                self.times.uses[entry.order.package] = True
                self.plan.late.setdefault(entry.rank, {}).setdefault(
                    entry.order.module, entry.order
                )

    def _note_unsuited(self, module: str, reason: str) -> None:
        self.is_void |= module not in self.plan.unsuited
        self.plan.unsuited.setdefault(module, reason)

    def in_rank(self, order: LibraryImport) -> LibraryImport:
        """Without the variables by which the controller passes for rank 0."""
        changes = dict(order.changes)
        for name, (value, before) in () if order.is_late else self.pretended.items():
            if changes.get(name) == value:
                del changes[name]
                changes |= {} if before is None else {name: before}
        return dataclasses.replace(order, changes=changes)

    def _spawn(self, preload: Sequence[str], hash_seed: int | None) -> Zygote:
        given = self._config.invocation_params
        args, how = list(map(str, given.args)), {"cwd": given.dir, "variables": self._variables}
        return spawn(self.scratch, preload, args, hash_seed, self._recorder, **how)

    def _close(self) -> None:
        Zygote.close_all(self._started.values())
        self.scratch.remove()


_KEY = pytest.StashKey[Zygotes]()
