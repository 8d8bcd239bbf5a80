"""Spares later ranks DTensor's inference of output shapes, which takes a third of a small step.

It reads only an operator's global shapes and plain arguments, so any rank's answer is every rank's.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch

from disttest._dry_run.messages import InferredShapes
from disttest._torch import fakes

_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format)
_inherited: dict[str, object] = {}


def inherit(shapes: InferredShapes) -> None:
    """For the ranks that this process will fork."""
    _inherited.update(pickle.loads(shapes.pickled))


class Shapes:
    """The answers that this rank has had to work out."""

    def __init__(self) -> None:
        self._learnt: dict[str, object] = {}

    def install(self) -> None:
        fakes.wrap_shape_inference(self._remembering)

    def learnt(self) -> InferredShapes | None:
        """Only the first ranks pass them on."""
        is_news = self._learnt and not _inherited
        return InferredShapes(pickle.dumps(self._learnt)) if is_news else None

    def _remembering(self, original: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
        def infer(propagator: object, schema: object) -> object:
            question = fakes.shape_question(schema)
            if question is None or not _is_plain(question):
                return original(propagator, schema)
            if (key := repr(question)) in _inherited:
                return _inherited[key]
            self._learnt[key] = answer = original(propagator, schema)
            return answer

        return infer


def _is_plain(value: object) -> bool:
    """Whether its repr says all there is to it."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN
