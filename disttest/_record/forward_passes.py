"""Follows every module's calls, for the batch, the outputs, the precision and random draws."""

from __future__ import annotations

import dataclasses
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.nn import Module

from disttest._observer.training.listener import current_site
from disttest._platform import tensors
from disttest._record.entries import Draw, Output
from disttest._record.names import Names
from disttest._record.precision import epsilon_of_call
from disttest._torch import pipelines, training

_DEEPEST = 4
_MOST_SAMPLES = 1 << 16


@dataclasses.dataclass
class Passes:
    """What the forward passes with grad have shown since the last step."""

    modules: dict[int, weakref.ref[Module]] = dataclasses.field(default_factory=dict)
    """By id, in the order of their first calls."""
    batch: dict[tuple[str, tuple[int, ...]], list[int]] = dataclasses.field(default_factory=dict)
    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    generators: dict[str, int] = dataclasses.field(default_factory=dict)


class ForwardPasses:
    """The reader of one thread's module calls."""

    def __init__(self, names: Names, reads_outputs: bool, on_backward: Callable[..., None]) -> None:
        self.passes = Passes()
        self.epsilon = 0.0
        self.draw: Draw | None = None
        self._names = names
        self._reads_outputs = reads_outputs
        self._on_backward = on_backward
        self._stack: list[tuple[int, dict[str, int]]] = []
        """For each call under way, the module's id and the generators at its start."""
        self._has_grad = False

    @property
    def is_inside(self) -> bool:
        return bool(self._stack)

    def enter(self, module: Module) -> None:
        is_outermost = not self._stack
        self._stack.append((id(module), states := _generators(module, is_outermost)))
        self._names.path(module)
        if is_outermost:
            is_trial = pipelines.is_inferring_shapes(sys._getframe())
            self._has_grad = torch.is_grad_enabled() and not is_trial
        if self._has_grad:
            self.passes.generators = self.passes.generators or states
            self.passes.modules.setdefault(id(module), weakref.ref(module))

    def leave(self, module: Module, inputs: object, result: object) -> None:
        # torch.compile may have traced the start or the end of a call, and so hidden it.
        if id(module) not in (calls := [key for key, _ in self._stack]):
            return
        depth = len(calls) - 1 - calls[::-1].index(id(module))
        states, path = self._stack[depth][1], self._names.path(module)
        del self._stack[depth:]
        if self.draw is None and states != _generators(module, not self._stack):
            kind = type(module).__name__
            self.draw = Draw(f"{path[:-1]} ({kind})" if path else kind, current_site())
        outputs = [each for each in _tensors_in(result) if each.is_floating_point()]
        has_weights = next(module.parameters(), None) is not None
        if outputs and has_weights:
            self.epsilon = max(self.epsilon, epsilon_of_call(module, outputs[0], not self._stack))
        if not self._has_grad:
            return
        if outputs and has_weights and self._reads_outputs:
            self._add_output(path, module, max(outputs, key=lambda each: each.dim()))
        if not self._stack:
            if next(iter(self.passes.modules), None) == id(module):
                self._add_batch(inputs)
            is_trained = any(each.requires_grad for each in module.parameters())
            for each in outputs if is_trained else ():
                if each.grad_fn is not None:
                    each.grad_fn.register_prehook(self._on_backward)

    @training.unobserved()
    def _add_batch(self, inputs: object) -> None:
        for each in (part for whole in _tensors_in(inputs) for part in tensors.plain_parts(whole)):
            if each.dim() and each.numel() and not each.requires_grad:
                samples = self.passes.batch.setdefault((str(each.dtype), (*each.shape[1:],)), [])
                flat = each.detach().resolve_conj().flatten().cpu().clone()
                rows = flat.view(torch.uint8).numpy().reshape(len(each), -1)
                samples += map(zlib.crc32, rows[: max(0, _MOST_SAMPLES - len(samples))])

    def _add_output(self, path: str, module: Module, output: Any) -> None:
        is_wrapper = any(self._names.path(each) == path for each in module.children())
        is_partial = tensors.is_dtensor(output) and any(p.is_partial() for p in output.placements)
        if is_wrapper or is_partial or not output.dim():
            return
        with training.unobserved():
            for part in tensors.plain_parts(output)[:1]:
                if not part.numel():
                    continue
                rows = part.detach().reshape(-1, part.shape[-1])
                rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
                sums = torch.stack([rows.sum(0), rows.abs().sum(0)]).cpu().numpy()
                known = self.passes.outputs.get(path, Output(0, numpy.zeros_like(sums)))
                if known.sums.shape == sums.shape:
                    self.passes.outputs[path] = Output(known.rows + len(rows), known.sums + sums)


@training.unobserved()
def _generators(module: Module, all_of_them: bool) -> dict[str, int]:
    """Those of Python and NumPy are slower to read, and a model seldom uses them."""
    states = {"torch": zlib.crc32(torch.get_rng_state().numpy().data)}
    if torch.cuda.is_initialized():
        states["torch.cuda"] = zlib.crc32(torch.cuda.get_rng_state().numpy().data)
    for name, each in vars(module).items():
        if isinstance(each, torch.Generator):
            states[f"{type(module).__name__}.{name}"] = zlib.crc32(each.get_state().numpy().data)
    if all_of_them:
        twister: Any = numpy.random.get_state(legacy=False)["state"]
        states["numpy"] = zlib.crc32(b"".join(numpy.array(a).tobytes() for a in twister.values()))
        states["random"] = hash(random.getstate()[1])
    return states


def _tensors_in(value: object, depth: int = _DEEPEST) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each, depth - 1)
