"""Follows the tensors that a rank would have received, and all that it computes from them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from disttest._dry_run.messages import Limitation
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._dry_run.rank.unknown import UnknownValue
from disttest._observer import accesses
from disttest._observer.memory import PLAIN_TENSORS, tensors_in
from disttest._observer.tensor_uses import in_each_new_thread
from disttest._torch import dispatcher, fakes, hooks
from disttest._torch.dispatcher import UncompiledMode, next_kernel
from disttest._trace.calls import Call

__tracebackhide__ = True

# Under inference_mode these are not taken apart into the operators that have the tags.
_REVEALING = frozenset({"item", "is_nonzero", "argwhere", "nonzero_numpy"})
_REVEALING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# The shape of their result depends on their masks alone.
_MASKING = frozenset({"index", "masked_select"})
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"})
_ERRORS_OF_VALUES = (RuntimeError, IndexError, ValueError)


class _Effect(NamedTuple):
    """What an operator does with values."""

    name: str
    reads: tuple[accesses.Use, ...]
    writes: tuple[accesses.Use, ...]
    reveals: bool
    """Python learns something of them, from its result or from the shape of that."""


class _Thread(threading.local):
    """What one thread is in the middle of."""

    may_read = False
    last_receipt: tuple[Call] | None = None
    """A new object each time."""


class Received(UncompiledMode):
    """The mode that marks the storages whose values are unknown, and stops a rank at their use."""

    def __init__(self, journal: LocalJournal) -> None:
        super().__init__()
        self._journal = journal
        self._sources = weakref.WeakKeyDictionary[torch.UntypedStorage, Call]()
        self._thread = _Thread()
        self._has_any = False

    def install(self) -> None:
        """Turns it on for good, in this thread and in those that start later."""
        in_each_new_thread(lambda: self.switch(True))
        self.switch(True)
        # These can read a tensor's memory without any operator that a mode would see.
        for row in (*hooks.CONVERSIONS, *hooks.DIRECT_READERS):
            row.wrap(functools.partial(self._reading, row.name))

    def mark(self, tensors: Iterable[torch.Tensor], source: Call) -> None:
        """The call has written to them."""
        self._has_any, self._thread.last_receipt = True, (source,)
        for tensor in tensors:
            self._sources[tensor.untyped_storage()] = source

    def source_of(self, tensors: object) -> Call | None:
        """A call on which their values depend, if there is one."""
        for tensor in dense_parts(tensors):
            try:
                if source := self._sources.get(tensor.untyped_storage()):
                    return source
            except NotImplementedError:  # One of torch.func's wrappers, which has none.
                continue
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, thread = kwargs or {}, self._thread
        before, source = thread.last_receipt, None
        if self._has_any:
            source = self.source_of(_given(effect_of(func).reads, args, kwargs))
        try:
            result = next_kernel(func, types, args)(*args, **kwargs)
        except Exception as error:
            may_be_of_values = source is not None and isinstance(error, _ERRORS_OF_VALUES)
            if may_be_of_values and not _fails_without_values(func, args, kwargs):
                self._journal.give_up(Limitation.VALUE, effect_of(func).name, source)
            if (own := error.__traceback__) and own.tb_next:
                own.tb_next = (
                    own.tb_next.tb_next
                )  # The operator's frame is there only for the mode.
            raise
        if not self._has_any:
            return result
        effect = effect_of(func)
        # An operator of DTensor's may issue a collective on the way.
        if thread.last_receipt and thread.last_receipt is not before and func.namespace != "c10d":
            source = source or thread.last_receipt[0]
        if source is not None:
            self._spread(source, effect, args, kwargs, result)
        elif effect.name in _OVERWRITING:
            for tensor in filter(_fills_its_storage, dense_parts(args[0])):
                self._sources.pop(tensor.untyped_storage(), None)
        return result

    def _spread(self, source: Call, effect: _Effect, args: Any, kwargs: Any, result: Any) -> None:
        if effect.reveals and not self._thread.may_read:
            masks = (each for each in dense_parts(args[1:]) if each.dtype.itemsize == 1)
            if effect.name not in _MASKING or self.source_of(list(masks)):
                self._journal.give_up(Limitation.VALUE, effect.name, source)
        for tensor in dense_parts((result, _given(effect.writes, args, kwargs))):
            self._sources[tensor.untyped_storage()] = source

    def _reading(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        if_unknown, thread = _IF_UNKNOWN.get(name, lambda value, give_up: give_up()), self._thread

        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if thread.may_read or not self._has_any:
                return original(tensor, *args, **kwargs)
            before, thread.may_read = thread.last_receipt, True
            try:
                value = original(tensor, *args, **kwargs)
            finally:
                thread.may_read = False
            receipt = None if thread.last_receipt is before else thread.last_receipt
            if (source := receipt[0] if receipt else self.source_of(tensor)) is None:
                return value
            by = name.strip("_")
            return if_unknown(value, lambda: self._journal.give_up(Limitation.VALUE, by, source))

        return read


def dense_parts(argument: object) -> Iterator[torch.Tensor]:
    """The tensors in it that hold values in memory of their own."""
    if isinstance(argument, list | tuple):
        for each in argument:
            yield from dense_parts(each)
    elif type(argument) in PLAIN_TENSORS and (values := fakes.sparse_values(argument)):
        yield from values
    else:
        yield from tensors_in(argument)


@functools.cache
def effect_of(operator: Any) -> _Effect:
    name = accesses.name_of(operator)
    uses = () if getattr(operator, "namespace", "") == "c10d" else accesses.uses_of(operator)
    is_replaced = name in _OVERWRITING
    # An operator such as `to` or `reshape` may return a view, but also a copy.
    arguments = dispatcher.tensor_arguments(operator)
    viewed = [accesses.Use(at, each, False, False) for at, each, _, is_view in arguments if is_view]
    tags = getattr(operator, "tags", ())
    return _Effect(
        name,
        (*viewed, *(use for use in uses if not (is_replaced and use.writes))),
        tuple(use for use in uses if use.writes),
        name in _REVEALING or any(tag in tags for tag in _REVEALING_TAGS),
    )


def _given(uses: Iterable[accesses.Use], args: Any, kwargs: dict[str, Any]) -> list[object]:
    return [
        args[use.position] if use.position < len(args) else kwargs.get(use.name) for use in uses
    ]


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _fails_without_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """As it does for a wrong shape, but not for an index out of range or a singular matrix."""
    if any(hasattr(each, "__tensor_flatten__") for each in args):
        # A second try with a DTensor might issue its collectives again.
        return all(each.dtype.is_floating_point for each in dense_parts(args))
    try:
        operator(*_on_meta(args), **{name: _on_meta(each) for name, each in kwargs.items()})
    except NotImplementedError:
        return False
    except Exception:
        return True
    return False


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_on_meta, value))
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _unknown(value: Any, give_up: Any) -> Any:
    if isinstance(value, list):
        return [_unknown(each, give_up) for each in value]
    return UnknownValue(type(value), give_up)


def _as_it_is(value: Any, give_up: Any) -> Any:
    return value


_IF_UNKNOWN = {
    "item": _unknown,
    "tolist": _unknown,
    "__repr__": _as_it_is,
    "__reduce_ex__": _as_it_is,
}
