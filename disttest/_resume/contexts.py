"""What the ranks do, beside their record, in the runs of a check. Each is a test's context."""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.optim import Optimizer

from disttest._frozen import frozen
from disttest._observer.files import log
from disttest._observer.training import hooks
from disttest._observer.training.listener import Listener, parameters_of
from disttest._record.entries import RankStep
from disttest._record.pieces import piece_of
from disttest._record.record import Record
from disttest._record.recorder import Recorder
from disttest._resume import untrained
from disttest._resume.changes import Store
from disttest._resume.recorded import Recorded
from disttest._resume.wrappers import Wrappers
from disttest._resume.writer import Writer


@frozen
class KeepChanges:
    """The order to keep the changes to a folder. It comes after that of a record."""

    folder: Path
    store: Store

    @contextlib.contextmanager
    def __call__(self, rank: int) -> Iterator[None]:
        """The wrappers stay, since the rank runs no other test, and may write until it ends."""
        (file_log := log.instances[-1]).begin_test()
        writer = Writer(rank, self.folder, self.store, file_log, _step_counter())
        Wrappers(writer).install()
        hooks.guests.append(_LastSave(writer))
        yield


class _LastSave(Listener):
    def __init__(self, writer: Writer) -> None:
        self._threads = writer.threads

    def end(self) -> None:
        self._threads.wait_until_idle()


@frozen
class KeepTensors:
    """The order to keep what a record lacks: the untrained tensors, and the weights at the end.

    A resumed run may take no step, and then those are all that shows what it has loaded.
    """

    folder: Path

    @contextlib.contextmanager
    def __call__(self, rank: int) -> Iterator[None]:
        last, watcher = _LastWeights(), untrained.Watcher(_step_counter())
        hooks.guests += last, watcher
        # TorchScript would change its kernels after a few calls, and so a resumed run's bits.
        with watcher.install(), torch.jit.optimized_execution(False):
            yield
        self._file(rank, "weights").write_bytes(pickle.dumps(last.step))
        self._file(rank, "untrained").write_bytes(pickle.dumps((watcher.found, watcher.problem)))

    def take(self, record: Record) -> Recorded:
        """Loads what the ranks have written, and removes it."""
        weights, others = (
            [self._file(rank, suffix) for rank in range(len(record.ranks))]
            for suffix in ("weights", "untrained")
        )
        found = []
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # The run has failed.
            found = [pickle.loads(each.read_bytes()) for each in others]
        for rank_log, (_, problem) in zip(record.ranks, found, strict=False):
            rank_log.problem = rank_log.problem or problem
        recorded = Recorded(record, Record.load(weights), [each for each, _ in found])
        for each in (*weights, *others):
            each.unlink(missing_ok=True)
        return recorded

    def _file(self, rank: int, suffix: str) -> Path:
        return self.folder / f"{rank}.{suffix}"


def _step_counter() -> Callable[[], int]:
    recorder = next(each for each in hooks.guests if isinstance(each, Recorder))
    return lambda: recorder.steps


class _LastWeights(Listener):
    """The reader of the optimizers' weights, which it names by their numbers."""

    def __init__(self) -> None:
        self.step = RankStep(0, None)
        self._optimizers: list[tuple[int, weakref.ref[Optimizer]]] = []

    def made_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append((id(optimizer), weakref.ref(optimizer)))

    def freed(self, holder: object, by_collector: bool) -> None:
        if isinstance(holder, Optimizer):
            self._read(holder)

    def end(self) -> None:
        for optimizer in filter(None, (reference() for _, reference in self._optimizers)):
            self._read(optimizer)

    def _read(self, optimizer: Optimizer) -> None:
        numbers = [at for at, (known, _) in enumerate(self._optimizers) if known == id(optimizer)]
        for at, each in enumerate(parameters_of(optimizer) if numbers else ()):
            if piece := piece_of(each):
                self.step.weights[f"parameter {at}, optimizer {numbers[-1]}"] = piece
