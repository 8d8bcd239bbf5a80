"""Takes the record of a test's training, in a rank."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import pickle
import statistics
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.nn.modules import module as all_modules
from torch.optim import Optimizer

from disttest._frozen import frozen
from disttest._observer.interceptors import Invocation
from disttest._observer.training import hooks
from disttest._observer.training.listener import NO_GRAPHS, Listener, current_site, parameters_of
from disttest._platform.modules import COMPILED
from disttest._record import tracking
from disttest._record.entries import End, Piece, Problem, RankStep, Tracked
from disttest._record.forward_passes import ForwardPasses, Passes
from disttest._record.last_values import LastValueReader
from disttest._record.names import Names
from disttest._record.perturbation import Perturbation, Perturber
from disttest._record.pieces import (
    as_tensor,
    epsilon_of,
    gradient_norm,
    gradients_of,
    note_meshes,
    numbers_in,
    piece_of,
    pieces_in,
)
from disttest._torch import cuda, training
from disttest._torch.hook import hide_from_compiler, problem_of
from disttest._trace.calls import Family, Site

__tracebackhide__ = True

MOST_STEPS = 1000
MOST_BYTES = 128 << 20
_SAME_SCALE = 0.02
_OF_GLOBAL_HOOKS = r"Using `torch.compile\(module\)` when there are global hooks"
REPORT_IT = "Report this to disttest, with the kind of model and optimizer"


class RecordTooLarge(BaseException):
    """The end of a test whose record has passed a limit. No `except Exception` catches it."""


@frozen
class Request:
    """The order to record a test. In each rank it is the context in which the test runs."""

    folder: Path = Path()
    outputs: bool = False
    """Whether to keep each module's output."""
    last_values: bool = False
    """Whether to keep the weights and the buffers that the training ends with."""
    outlasts_optimizer: bool = False
    """Whether to read those when the test ends, even if their optimizer was freed before."""
    state: bool = False
    """Whether to keep the optimizer's state."""
    perturbation: Perturbation | None = None
    may_stop: bool = True
    """Whether a record that passes a limit ends the test."""

    def file_of(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}"

    @contextlib.contextmanager
    def __call__(self, rank: int) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            recorder = Recorder(self, stack.enter_context(self.file_of(rank).open("wb", 0)))
            recorder.install(stack)
            yield


class Recorder(Listener):
    """The listener that writes a rank's entries. An error of its own becomes a Problem."""

    def __init__(self, request: Request, file: BinaryIO) -> None:
        self._request, self._file = request, file
        self._names = Names()
        self._forward = ForwardPasses(self._names, request.outputs, self._backward_begins)
        self._last = LastValueReader(self._names)
        self._perturber = Perturber(request.perturbation) if request.perturbation else None
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._is_on = True
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, int]()
        self._numbers = itertools.count()
        self.steps = self._depth = 0
        self._in_step: set[int] = set()
        """The ids of the parameters that the latest step has updated."""
        self._before: dict[int, tuple[Piece | None, dict[str, Piece | None]]] = {}
        self._gradients: dict[int, tuple[Piece | None, float]] | None = None
        self._backward_norms: dict[int, float] = {}
        self._has_backward = self._awaits_backward = False
        self._has_optimizer = self._has_overflow = False

    def install(self, stack: contextlib.ExitStack) -> None:
        def enter(module: torch.nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling() and self._is_own_call():
                self._safely(self._enter, module)

        def leave(module: torch.nn.Module, args: object, *rest: object) -> None:
            if not torch.compiler.is_compiling() and self._is_own_call():
                # After an exception torch leaves out the keyword arguments.
                self._safely(self._leave, module, (args, rest[:-1]), rest[-1])

        for hook in (enter, leave):
            hide_from_compiler(hook.__code__)
        for handle in (
            all_modules.register_module_module_registration_hook(self._note_child),
            all_modules.register_module_forward_pre_hook(enter),
            all_modules.register_module_forward_hook(leave, with_kwargs=True, always_call=True),
        ):
            stack.enter_context(handle)
        hooks.guests.append(self)
        stack.callback(hooks.guests.remove, self)
        tracking.receivers.append(track := functools.partial(self._safely, self._track))
        stack.callback(tracking.receivers.remove, track)

    def made_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, next(self._numbers))
        self._has_optimizer = True
        self._safely(note_meshes, parameters_of(optimizer))
        self._safely(self._perturb, parameters_of(optimizer))

    def freed(self, holder: object, by_collector: bool) -> None:
        # The collector comes at another moment in each run.
        if not (by_collector or self._request.outlasts_optimizer):
            self._safely(self._last.freed, holder)

    def called(self, invocation: Invocation) -> None:
        """DDP's hooks and FSDP may reduce the gradients in fewer bits than the model has."""
        call = invocation.known.call
        if call.in_backward and call.family in (Family.ALL_REDUCE, Family.REDUCE_SCATTER):
            given = invocation.args[0]
            dtype = getattr(given[0] if isinstance(given, list) else given, "dtype", torch.float64)
            self._forward.epsilon = max(self._forward.epsilon, epsilon_of(dtype))

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._depth += 1
        if self._depth == 1:
            self._safely(self._begin_step, optimizer, has_closure)

    def stepped(self, optimizer: Optimizer, site: Site | None) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._safely(self._end_step, optimizer, site)

    def captured(self) -> None:
        reason = "the training runs in a CUDA graph, whose replays cannot be recorded"
        self._give_up(Problem(reason, NO_GRAPHS, current_site()))

    def end(self) -> None:
        if self._depth:
            self._give_up(Problem("an optimizer's step raised", "Let every step run to its end"))
        self._safely(self._last.read)
        seen = self._has_backward, self._has_optimizer, self._has_overflow
        end = End(self._forward.epsilon, *seen, self._last.values)
        self._safely(self._file.write, pickle.dumps(end))
        self._is_on = False

    def _note_child(self, parent: torch.nn.Module, name: str, child: Any) -> None:
        if not torch.compiler.is_compiling():
            self._names.note_child(parent, child)
            if name == COMPILED:  # Only now, since pytest sets its filters as the test starts.
                warnings.filterwarnings("ignore", _OF_GLOBAL_HOOKS)

    def _is_own_call(self) -> bool:
        """Activation checkpointing repeats calls in the backward pass."""
        return threading.get_ident() == self._thread and not training.is_in_backward()

    def _safely(self, function: Callable[..., object], *args: Any) -> None:
        if cuda.is_capturing():
            self.captured()
        if self._is_on and os.getpid() == self._pid:
            try:
                function(*args)
            except Exception as error:
                reason = f"the training could not be recorded ({problem_of(error)})"
                self._give_up(Problem(reason, REPORT_IT, current_site()))

    def _give_up(self, problem: Problem) -> None:
        if self._is_on:
            self._is_on = False
            with contextlib.suppress(OSError):  # The missing End then tells of it.
                self._file.write(pickle.dumps(problem))

    def _write(self, entry: object) -> None:
        data = pickle.dumps(entry, pickle.HIGHEST_PROTOCOL)
        if self._file.tell() + len(data) <= MOST_BYTES and self.steps <= MOST_STEPS:
            self._file.write(data)
            return
        limit = f"{MOST_STEPS} steps" if self.steps > MOST_STEPS else f"{MOST_BYTES >> 20} MiB"
        reason = f"a rank's record passed the limit of {limit} in step {max(1, self.steps)}"
        fewer = f"Train for at most {self.steps - 1} steps, or give" if self.steps > 1 else "Give"
        remedy = f"{fewer} the model fewer layers or a smaller vocabulary, or track smaller tensors"
        self._give_up(Problem(reason, remedy, current_site()))
        if self._request.may_stop:
            raise RecordTooLarge(f"{reason}. {remedy}")

    def _perturb(self, parameters: Any) -> None:
        if self._perturber is not None and not self.steps:
            self._perturber.move(parameters)

    def _enter(self, module: torch.nn.Module) -> None:
        if not self._forward.is_inside:
            self._perturb(module.parameters())
        self._forward.enter(module)
        if self._request.last_values:
            self._last.before_call(module)

    def _leave(self, module: torch.nn.Module, inputs: object, result: object) -> None:
        earlier = self._forward.draw
        self._forward.leave(module, inputs, result)
        if self._forward.draw is not earlier:
            self._write(self._forward.draw)

    def _backward_begins(self, *_: object) -> None:
        def note_norms() -> None:
            self._awaits_backward = False
            held = (each for optimizer in self._optimizers for each in parameters_of(optimizer))
            self._backward_norms = {id(each): gradient_norm(each) for each in held}
            self._has_overflow |= not math.isfinite(sum(self._backward_norms.values()))

        def queue_last() -> None:  # DDP and FSDP2 finish the gradients in callbacks too.
            training.after_backward(lambda: self._safely(note_norms))

        self._has_backward = True
        if not self._awaits_backward:
            self._awaits_backward = training.after_backward(queue_last)

    def _begin_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        parameters = parameters_of(optimizer)
        note_meshes(parameters)
        if has_closure:
            self._perturb(parameters)
        states = optimizer.state if self._request.state else {}
        self._before = {
            id(each): (piece_of(each), pieces_in(states.get(each, {}))) for each in parameters
        }
        self._gradients = None if has_closure else gradients_of(parameters)

    def _end_step(self, optimizer: Optimizer, site: Site | None) -> None:
        passes, self._forward.passes = self._forward.passes, Passes()
        gradients = self._gradients or gradients_of(parameters_of(optimizer))
        if passes.modules or not self.steps or not self._in_step.isdisjoint(self._before):
            self.steps, self._in_step = self.steps + 1, set()
        self._in_step.update(self._before)
        step = RankStep(self.steps - 1, site, scale=self._scale(gradients))
        step.batch, step.outputs, step.generators = passes.batch, passes.outputs, passes.generators
        names, held = self._names.parameters(), {}
        owner = self._optimizers.setdefault(optimizer, next(self._numbers))
        order = sorted(self._optimizers.values()).index(owner)
        for number, group in enumerate(optimizer.param_groups):
            settings = dict(numbers_in(group))
            for at, each in enumerate(group["params"]):
                unnamed = f"optimizer{f'#{order + 1}' * bool(order)}.param_groups[{number}][{at}]"
                name = self._names.for_shape(names.get(id(each), unnamed), each.shape)
                before, state = self._before.get(id(each), (None, {}))
                if before is None or (after := piece_of(each)) is None:
                    continue
                step.weights[name], step.stepped[name], held[name] = before, after, each
                step.settings[name] = settings
                step.state |= {f"{key} of {name}": piece for key, piece in state.items() if piece}
                if (gradient := gradients[id(each)][0]) is not None:
                    step.gradients[name] = gradient
                    step.used.add(name)
        modules = [module for each in passes.modules.values() if (module := each()) is not None]
        for module in modules:
            for each in module.parameters(recurse=False):
                step.used.add(name := self._names.for_shape(names[id(each)], each.shape))
                if name not in step.weights and (piece := piece_of(each)):
                    step.weights[name], held[name] = piece, each
        if self._request.last_values:
            self._last.stepped(step.number, optimizer, held, modules)
        self._before, self._gradients, self._awaits_backward = {}, None, False
        self._write(step)

    def _scale(self, gradients: Mapping[int, tuple[object, float]]) -> float | None:
        earlier = self._backward_norms
        ratios = [norm / earlier[key] for key, (_, norm) in gradients.items() if earlier.get(key)]
        usual = statistics.median_low(ratios) if ratios else 0.0
        alike = sum(abs(each - usual) < _SAME_SCALE * usual for each in ratios)
        return usual if 2 * alike > len(ratios) else None

    def _track(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if (piece := piece_of(as_tensor(value))) is None:
                raise ValueError(f"this rank has no values of {name}")
            self._write(Tracked(name, self.steps, current_site(), piece))
