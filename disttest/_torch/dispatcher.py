"""torch's dispatcher: its operators, the kernels that disttest adds, and dispatch modes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from disttest._frozen import frozen
from disttest._platform import frames
from disttest._torch import hooks, source_files
from disttest._torch.hook import Hook, hide_from_compiler

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = hooks.DISPATCH_MODE.value if hooks.DISPATCH_MODE.is_present() else object

_DEEPEST_MODE = 4
_OVERLOAD: Any = type(torch.ops.aten.add_.Tensor)
_libraries: list[object] = []  # A library takes its kernels with it when it is collected.


@frozen
class Operator:
    """An operator of the dispatcher, through which calls from Python and C++ both pass."""

    namespace: str
    name: str
    arguments: dict[str, str]
    """The type of each, by name."""
    defaults: tuple[Any, ...]
    returns_outputs: bool
    """Whether it returns its first argument before its handle."""
    redispatch: Callable[..., Any]
    keys_below: Any
    """To mask the key set with, so that a redispatch goes on to the backend."""

    @classmethod
    @functools.cache
    def of(cls, packet: Any) -> Operator:
        schema = hooks.SCHEMA.of(packet.default)
        return cls(
            namespace=schema.name.partition("::")[0],
            name=schema.name.partition("::")[2],
            arguments={each.name: str(each.type) for each in schema.arguments},
            defaults=tuple(each.default_value for each in schema.arguments),
            returns_outputs=len(schema.returns) > 1,
            redispatch=hooks.REDISPATCH.of(hooks.OPERATOR_HANDLE.of(packet.default)),
            keys_below=hooks.KEYS_AFTER.value(torch.DispatchKey.BackendSelect),
        )


class TensorArgument(NamedTuple):
    """An argument of an operator that takes a tensor, or a list of them."""

    position: int
    name: str
    is_written: bool
    is_viewed: bool


def interpose(row: Hook, make_kernel: Callable[[Operator], Callable[..., Any]]) -> None:
    """Has the row's operator call `kernel(key_set, *arguments)` just above the backend's own."""
    row.guard(None)(lambda: _register(Operator.of(row.value), make_kernel))()


@functools.cache
@hooks.OPERATOR_NAMES.guard(())
def group_operators() -> list[Operator]:
    """Each c10d operator on a group. A zygote looks for them once, for all its ranks."""
    names = (name for name in hooks.OPERATOR_NAMES.value() if name.startswith("c10d::"))
    packets = {name.removeprefix("c10d::").partition(".")[0] for name in names}
    found = (Operator.of(getattr(torch.ops.c10d, name)) for name in packets)
    return [each for each in found if "ProcessGroup" in str(each.arguments.values())]


@hooks.OPERATOR_NAMES.guard(None)
def interpose_on_others(make_kernel: Callable[[Operator], Callable[..., Any]]) -> None:
    """The same for each c10d operator on a group that the table has no row for."""
    known = {row.name for row in hooks.OPERATORS}
    for operator in group_operators():
        if operator.name not in known:
            _register(operator, make_kernel)


def _register(operator: Operator, make_kernel: Callable[[Operator], Callable[..., Any]]) -> None:
    hide_from_compiler((kernel := make_kernel(operator)).__code__)
    _libraries.append(library := torch.library.Library(operator.namespace, "IMPL"))
    library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)


@hooks.SCHEMA.guard(())
def tensor_arguments(operator: Any) -> list[TensorArgument]:
    found = []
    is_plain = isinstance(operator, _OVERLOAD)  # Not of a higher order.
    for position, argument in enumerate(hooks.SCHEMA.of(operator).arguments if is_plain else ()):
        if "Tensor" in str(argument.type):
            alias = argument.alias_info
            is_written = alias is not None and alias.is_write
            is_viewed = alias is not None and not is_written
            found.append(TensorArgument(position, argument.name, is_written, is_viewed))
    return found


def reduce_op_name(number: int) -> str:
    kinds: Any = dist.ReduceOp.RedOpType
    return str(kinds(number).name)


class UncompiledMode(TorchDispatchMode):
    """A dispatch mode that torch.compile neither traces nor stops for."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        hide_from_compiler(self.__torch_dispatch__.__code__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way to hide the mode would import all of dynamo.

    @hooks.PUSH_MODE.guard(False)
    def switch(self, is_wanted: bool) -> bool:
        """Turns it on or off in this thread, and returns whether it was on.

        It goes below the thread's other modes, so that they still end in their order.
        """
        modes = [hooks.MODE_AT.value(at) for at in range(hooks.MODE_COUNT.value())]
        was_on = any(each is self for each in modes)
        is_tracing = any(hasattr(each, "_mode_key") for each in modes)
        if is_wanted != was_on and not is_tracing:
            push, pop = hooks.PUSH_MODE.value, hooks.POP_MODE.value
            for _ in modes:
                pop(None)
            others = [each for each in modes if each is not self]
            for each in [self, *others] if is_wanted else others:
                push(each)
        return was_on


_profiler_is_on = hooks.PROFILER_IS_ON.value if hooks.PROFILER_IS_ON.is_present() else bool


def next_kernel(operator: Any, types: Any, args: Any) -> Any:
    """What a mode calls to run an operator. Under the profiler, that does not count it again."""
    return operator if types or not _profiler_is_on() else _uncounted(operator, args) or operator


@hooks.TENSOR_KEYS.guard(None)
def _uncounted(operator: Any, args: Any) -> Any:
    namespace, tensors = getattr(operator, "namespace", ""), flat_tensors(args)
    if "c10d" in namespace and tensors and not operator.__name__.startswith("wait_tensor"):
        # The profiler must still see the calls below these. c10d's own kernel is in BackendSelect.
        select = torch.DispatchKey.BackendSelect
        keys = hooks.TENSOR_KEYS.value(tensors[0]) & hooks.KEYS_AFTER.value(select)
        return functools.partial(
            operator.redispatch, keys.add(select) if namespace == "c10d" else keys
        )
    set_recording = hooks.SET_RECORDING.value

    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        set_recording(False)
        try:
            return operator(*args, **kwargs)
        finally:
            set_recording(True)

    return unrecorded if isinstance(operator, _OVERLOAD) else None


def flat_tensors(argument: object) -> list[torch.Tensor]:
    """The tensors in an operator's argument, however deep its lists go."""
    if isinstance(argument, list | tuple):
        return [tensor for each in argument for tensor in flat_tensors(each)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def past_dispatch_modes(caller: FrameType | None) -> FrameType | None:
    """The frame that would have called a c10d operator, had no dispatch mode come between."""
    while caller is not None and source_files.calls_operators(caller.f_code.co_filename):
        near = itertools.islice(frames.outward(caller), _DEEPEST_MODE)
        mode = next((each for each in near if each.f_code.co_name == "__torch_dispatch__"), None)
        if mode is None or not any(map(_is_c10d_operator, mode.f_locals.values())):
            break
        outer = frames.outward(mode.f_back)
        caller = next(
            (f for f in outer if not source_files.wraps_modes(f.f_code.co_filename)), None
        )
    return caller


def _is_c10d_operator(value: Any) -> bool:
    return issubclass(type(value), _OVERLOAD) and value.namespace == "c10d"
