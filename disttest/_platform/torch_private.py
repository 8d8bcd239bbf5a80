"""The private APIs of torch.distributed. Where one is missing, diagnosis is lost but tests run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from disttest._config.backend_names import NCCL_NAMES
from disttest._config.environment import AGENT_STORE_VARIABLE, variables_set
from disttest._platform.gpu import devices

_P = ParamSpec("_P")
_R = TypeVar("_R")

C10D_FILE = c10d.__file__
_DISTRIBUTED_FOLDER = os.path.dirname(C10D_FILE) + os.sep
# Where torch's C++ waits for the collectives that it issued itself.
_NATIVE_WAIT_FILES = (
    "torch/autograd/graph.py",
    "torch/nn/parallel/distributed.py",
    "torch/distributed/utils.py",
    "torch/distributed/_functional_collectives.py",
    "torch/_ops.py",
)
_API_CHANGED = (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError)
_libraries: list[object] = []  # A library takes its kernels with it when it is collected.


def or_none(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        try:
            return function(*args, **kwargs)
        except _API_CHANGED:
            return None

    return guarded


@dataclasses.dataclass(frozen=True)
class Operator:
    """A c10d operator of the dispatcher, through which calls from Python and C++ both pass."""

    name: str
    arguments: tuple[str, ...]
    defaults: tuple[Any, ...]
    redispatch: Callable[..., Any]
    keys_below: Any
    """To mask the key set with, so that a redispatch goes on to the backend."""
    unbox_group: Callable[[Any], dist.ProcessGroup]
    unbox_work: Callable[[Any], dist.Work]
    returns_outputs: bool
    """Whether it returns its first argument before its handle."""


@or_none
def find_operator(name: str) -> Operator:
    overload = getattr(torch.ops.c10d, name).default
    arguments = overload._schema.arguments
    return Operator(
        name,
        tuple(argument.name for argument in arguments),
        tuple(argument.default_value for argument in arguments),
        overload._handle.redispatch_boxed,
        torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect),
        dist.ProcessGroup.unbox,
        dist.Work.unbox,
        len(overload._schema.returns) > 1,
    )


@or_none
def interpose(operator: Operator, kernel: Callable[..., Any]) -> bool:
    """Calls `kernel(key_set, *arguments)` just above the backend's own kernel."""
    hide_from_compiler(kernel.__code__)
    library = torch.library.Library("c10d", "IMPL")
    library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)
    _libraries.append(library)
    return True


@or_none
def operator_names() -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("c10d::") for name in names if name.startswith("c10d::")]


def hide_from_compiler(code: CodeType) -> None:
    """After a graph break, torch.compile would otherwise trace this code and all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


@or_none
def wrap_method(class_name: str, name: str, wrap: Callable[[Any], Any]) -> CodeType:
    """Returns the wrapper's code, by which a thread can be found in it."""
    owner = getattr(torch._C if class_name == "Future" else torch._C._distributed_c10d, class_name)
    wrapper = wrap(getattr(owner, name))
    # pybind11 tells by this name that a subclass's method leads back to the C++ one.
    code: CodeType = wrapper.__code__.replace(co_name=name)
    wrapper.__code__, wrapper.__name__ = code, name
    hide_from_compiler(code)
    setattr(owner, name, wrapper)
    return code


def wrap_device_waits(wrap: Callable[[Any], Any]) -> CodeType:
    """Wraps the functions that wait for a whole GPU, and returns the wrappers' code."""
    # A module may have imported a public one by name, and a test may have replaced it.
    native = [(torch._C, "_cuda_synchronize"), (torch._C, "_accelerator_synchronizeDevice")]
    for owner, name in [*native, (torch.cuda, "synchronize")]:
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
    hide_from_compiler(torch.cuda.synchronize.__code__)
    return torch.cuda.synchronize.__code__


@or_none
def wrap_group_naming(wrap: Callable[[Any], Any]) -> bool:
    """Wraps the function of (ranks, is hashed) that each rank calls for each group that is made."""
    c10d._process_group_name = wrap(c10d._process_group_name)
    return True


@or_none
def wrap_group_hashing(wrap: Callable[[Any], Any]) -> bool:
    """Wraps the function that names a group whose members make it by themselves."""
    c10d._hash_ranks_to_str = wrap(c10d._hash_ranks_to_str)
    return True


@contextlib.contextmanager
def groups_hidden(groups: Iterable[object]) -> Iterator[None]:
    """Keeps them out of the count of live groups, which torch hashes into a name."""
    names: dict[Any, Any] = c10d._world.pg_names
    hidden = {group: names.pop(group) for group in groups if group in names}
    try:
        yield
    finally:
        names.update(hidden)


@or_none
def group_of_backend(backend: object) -> tuple[dist.ProcessGroup, str] | None:
    """The group that has this backend object, and the type of device that it serves."""
    groups: list[Any] = list(c10d._world.pg_map)
    for group in groups:
        for device in sorted(group._device_types, key=lambda device: device.type):
            if group._get_backend(device) is backend:
                return group, device.type
    return None


@or_none
def source_of(work: Any) -> int:
    """Within its group, the rank that a finished receive has heard from."""
    return int(work._source_rank())


def innermost_store(store: dist.Store) -> object:
    return getattr(store, "_underlying_non_prefix_store", store)


def reduce_op_name(number: int) -> str:
    kinds: Any = dist.ReduceOp.RedOpType
    return str(kinds(number).name)


@or_none
def group_backend(group: dist.ProcessGroup, device_type: str) -> str:
    pairs = [pair.partition(":") for pair in c10d._world.pg_backend_config[group].split(",")]
    return {device: backend for device, _, backend in pairs}[device_type]


def live_groups() -> list[object]:
    return list(getattr(getattr(c10d, "_world", None), "pg_map", ()))


def is_coalescing() -> bool:
    return bool(getattr(getattr(c10d, "_world", None), "pg_coalesce_state", ()))


@or_none
def group_timeouts() -> dict[str, float]:
    return {
        name: _timeout_of(group) or float("inf")
        for group, name in list(c10d._world.pg_names.items())
    }


@or_none
def _timeout_of(group: Any) -> float:
    backends = [group._get_backend(device) for device in group._device_types]
    unwrapped = [getattr(backend, "wrapped_pg", backend) for backend in backends]
    return float(min(backend.options._timeout.total_seconds() for backend in unwrapped))


@or_none
def group_in_creation(frame: FrameType) -> tuple[str, tuple[int, ...], int, float] | None:
    """Name, members (none for the default group), size and timeout, if the frame is making one."""
    while frame.f_code is not c10d._new_process_group_helper.__code__:
        # From torch 2.14 the backend is made by a function that this one calls.
        if frame.f_back is None or not is_distributed(frame.f_code.co_filename):
            return None
        frame = frame.f_back
    names = frame.f_locals
    members = tuple(names["global_ranks_in_group"])
    return names["group_name"], members, names["group_size"], names["timeout"].total_seconds()


@or_none
def current_stream(tensor: torch.Tensor) -> int:
    """The public way builds an object, which takes as long as a small NCCL call."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device())


def is_functional_call(path: str) -> bool:
    """Whether a collective that is issued from that file is waited for only when it is used."""
    return path.endswith("torch/_ops.py")


def is_backward(frame: FrameType) -> bool:
    """Whether a thread with that innermost frame waits for autograd's engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def is_distributed(path: str) -> bool:
    return path.startswith(_DISTRIBUTED_FOLDER)


def may_wait_natively(path: str) -> bool:
    return path.endswith(_NATIVE_WAIT_FILES)


@or_none
def rpc_is_running() -> bool:
    return bool(torch._C._distributed_rpc._is_current_rpc_agent_set())


@or_none
def join_held_store(held_port: int) -> None:
    """Makes `env://` a client of the harness's store, and leaves a test's own port to the test."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store
    joins = 0

    def create_store(host: str, port: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal joins
        with variables_set({AGENT_STORE_VARIABLE: str(port == held_port)}):
            store = create(host, port, *args, **kwargs)
        if port != held_port:
            return store
        # A later group must not read the addresses that an earlier one left in the store.
        joins += 1
        return store if joins == 1 else dist.PrefixStore(f"join-{joins}", store)

    rendezvous._create_c10d_store = create_store


def test_harness() -> Any:
    """The module of torch's multi-process test cases, if a test file has imported it."""
    return sys.modules.get("torch.testing._internal.common_distributed")


def skip_reason(exit_code: object) -> str | None:
    """What that exit code of a rank means to torch's test cases, if it means a skip."""
    skips = getattr(test_harness(), "TEST_SKIPS", {}).values()
    return next((skip.message for skip in skips if skip.exit_code == exit_code), None)


def _count_gpus() -> int:
    try:
        return len(devices.visible())
    except devices.NvmlError:  # The controller reports it, if the run needs a GPU.
        return 0


@or_none
def await_nccl_watchdogs() -> bool:
    """Waits until they have let go of finished calls. False if there is no NCCL group."""
    groups: list[Any] = [
        group for group in c10d._world.pg_map if group_backend(group, "cuda") in NCCL_NAMES
    ]
    if groups:
        torch.cuda.synchronize()
    for group in groups:
        with contextlib.suppress(RuntimeError):  # Not every variant has it.
            group._wait_for_pending_works()
    return bool(groups)


@contextlib.contextmanager
def cuda_forbidden(error: Callable[[], BaseException]) -> Iterator[None]:
    """Raises where CUDA would start, which it must not in a process that is yet to fork."""
    entrances = [(torch.cuda, "_lazy_init"), (torch._C, "_cuda_init")]
    saved = [(owner, name, vars(owner)[name]) for owner, name in entrances if name in vars(owner)]
    forbidden = True

    def guard(original: Callable[[], None]) -> Callable[[], None]:
        def start() -> None:
            if forbidden:  # A module may have kept this function.
                raise error()
            original()

        return start

    for owner, name, original in saved:
        setattr(owner, name, guard(original))
    # torch falls back on this where it cannot ask NVML, as for MIG slices. It starts the driver.
    if count := vars(torch._C).get("_cuda_getDeviceCount"):
        saved.append((torch._C, "_cuda_getDeviceCount", count))
        vars(torch._C)["_cuda_getDeviceCount"] = lambda: _count_gpus() if forbidden else count()
    try:
        with variables_set({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            yield
    finally:
        forbidden = False
        for owner, name, original in saved:
            setattr(owner, name, original)
