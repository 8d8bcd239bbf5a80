"""Adds up the memory of the tensors that are made in a block of code."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from disttest._observer.memory import tensors_in
from disttest._platform import thread_states
from disttest._platform.when_imported import when_imported
from disttest._torch import hooks
from disttest._torch.dispatcher import UncompiledMode, next_kernel
from disttest._torch.hook import Feature, NotChecked

__tracebackhide__ = True

_COMPILED = (
    "could not check the peak of memory: compiled code ran in the block, and its tensors are not "
    'seen. Measure it under torch.compiler.set_stance("force_eager")'
)
_active: list[Allocations] = []


class Allocations(UncompiledMode):
    """A dispatch mode that follows each new storage until it is freed, on whatever device."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_compiled_code = False
        self._sizes: dict[int, tuple[object, int]] = {}
        """By the storage's id: a weak reference, and its bytes."""
        self._now = self._peak = 0
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        _watch_what_passes_the_dispatcher()
        _active.append(self)
        self.switch(True)
        return self

    def __exit__(self, *_: object) -> None:
        self.switch(False)
        _active.remove(self)
        self._sizes.clear()

    @property
    def peak(self) -> int:
        hooks.require(Feature.MEASURE)
        for row in (hooks.DISPATCH_MODE, hooks.MODE_COUNT, hooks.PUSH_MODE):
            row.require()
        if self.saw_compiled_code:
            raise NotChecked(_COMPILED)
        return self._peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor comes back with its own operators on plain tensors.
        if torch.is_inference_mode_enabled() and hasattr(func, "decompose"):
            # Autograd is then out of the way, which would have taken this operator apart.
            with self._entered_again():
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        # torch.tensor() makes its tensor out of sight, and then shows it by this operator.
        is_fresh = func is torch.ops.aten.lift_fresh.default
        given = {} if is_fresh else _sizes_of([args, list(kwargs.values())])
        result = next_kernel(func, types, args)(*args, **kwargs)
        for tensor in _dense_tensors(result):
            storage = tensor.untyped_storage()
            if given.get(id(storage)) != storage.nbytes():
                self.note(storage)
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        """It is new, or has a new size."""
        key, size = id(storage), storage.nbytes()
        with self._lock:
            self._forget(key)
            self._sizes[key] = weakref.ref(storage, functools.partial(self._forget, key)), size
            self._now += size
        if self._now > self._peak:  # It must not depend on how soon gloo drops its tensors.
            thread_states.wait_for_late_threads()
            self._peak = max(self._peak, self._now)

    @contextlib.contextmanager
    def _entered_again(self) -> Iterator[None]:
        hooks.PUSH_MODE.value(self)
        try:
            yield
        finally:
            hooks.POP_MODE.value(None)

    def _forget(self, key: int, _: object = None) -> None:
        with self._lock:
            _, size = self._sizes.pop(key, (None, 0))
            self._now -= size


def _dense_tensors(value: object) -> Iterable[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return hooks.SPARSE_VALUES.of(value)(), hooks.SPARSE_INDICES.of(value)()
    return tensors_in(value, with_meta=True)


def _sizes_of(arguments: Any) -> dict[int, int]:
    if isinstance(arguments, list | tuple):
        return {key: size for each in arguments for key, size in _sizes_of(each).items()}
    is_storage = isinstance(arguments, torch.UntypedStorage)
    found = [arguments] if is_storage else [t.untyped_storage() for t in _dense_tensors(arguments)]
    return {id(storage): storage.nbytes() for storage in found}


@functools.cache
def _watch_what_passes_the_dispatcher() -> None:
    def resizing(original: Callable[..., Any]) -> Callable[..., Any]:
        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees a gathered parameter in this way, and gets its memory back."""
            before, result = storage.nbytes(), original(storage, size)
            for each in _active if size != before else ():
                each.note(storage)
            return result

        return resize

    def running(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            for each in _active:
                each.saw_compiled_code = True
            return original(*args, **kwargs)

        return run

    hooks.RESIZE_STORAGE.wrap(resizing)
    module = hooks.COMPILED_GRAPH.target.partition(":")[0]
    when_imported(module, lambda: hooks.COMPILED_GRAPH.wrap(running))
