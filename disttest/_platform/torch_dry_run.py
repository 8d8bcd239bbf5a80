"""The private torch APIs that a dry run is built from. A missing one gives None."""

from __future__ import annotations

import datetime
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from disttest._platform import frames
from disttest._platform.torch_private import hide_from_compiler, is_functional_call, or_none

_C10D: Any = torch._C._distributed_c10d
_FAKE = "fake"
_DEEPEST_MODE = 4
_MODE_WRAPPERS = ("torch/_compile.py", "torch/_dynamo/eval_frame.py", "torch/utils/_stats.py")
_libraries: list[object] = []  # A library takes its kernels with it when it is collected.

# The functions of DDP's that send the model's own tensors, and not its bookkeeping.
DDP_STATE_FUNCTIONS = ("_sync_params_and_buffers", "_distributed_broadcast_coalesced")
DDP_VERIFYING_FUNCTION = "_verify_param_shape_across_processes"
# Those in which pipeline stages agree on whether each has been told its shapes. 1 means yes.
PIPELINE_VOTE_FUNCTIONS = ("_warmup_forward_vote", "_warmup_backward_result")


class MadeGroup(NamedTuple):
    """A group that this rank has just joined."""

    group: dist.ProcessGroup
    members: tuple[int, ...]
    """Empty for the default group."""
    timeout: datetime.timedelta | None


def may_be_ddps(path: str) -> bool:
    """Whether DDP's C++ is called from that file."""
    return path.endswith(("torch/nn/parallel/distributed.py", "torch/autograd/graph.py"))


@or_none
def register_fake(name: str) -> bool:
    """Registers torch's fake backend under another name."""
    create = _C10D.FakeProcessGroup._create_internal

    def creator(store: object, rank: int, size: int, timeout: object) -> Any:
        return create(rank, size)

    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(name, creator, devices=["cpu"])
    dist.Backend.default_device_backend_map.update(defaults)
    return True


@or_none
def replace_backends(name: str, tell: Callable[[MadeGroup], None]) -> bool:
    """Gives each new group that backend. `get_backend` still names the one that was asked for."""
    original = c10d._new_process_group_helper
    names = list(inspect.signature(original).parameters)

    def make(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if (asked := given["backend"]) == _FAKE:
            return original(**given)
        given.update(backend=dist.Backend(name), backend_options=None, device_id=None)
        group, store = made = original(**given)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (asked, store)
            tell(MadeGroup(group, tuple(given["global_ranks_in_group"]), given.get("timeout")))
        return made

    c10d._new_process_group_helper = make
    return True


@or_none
def replace_rendezvous(store: Callable[[], dist.Store]) -> bool:
    """Keeps `env://` and `tcp://` from connecting to anything."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    rendezvous._create_c10d_store = lambda *args, **kwargs: store()
    return True


def past_dispatch_modes(caller: FrameType | None) -> FrameType | None:
    """The frame that would have called a c10d operator, had no dispatch mode come between."""
    while caller is not None and is_functional_call(caller.f_code.co_filename):
        near = itertools.islice(frames.outward(caller), _DEEPEST_MODE)
        mode = next((each for each in near if each.f_code.co_name == "__torch_dispatch__"), None)
        if mode is None or not any(
            isinstance(each, torch._ops.OpOverload) and each.namespace == "c10d"
            for each in mode.f_locals.values()
        ):
            break
        outer = frames.outward(mode.f_back)
        caller = next((f for f in outer if not f.f_code.co_filename.endswith(_MODE_WRAPPERS)), None)
    return caller


def sparse_values(tensor: Any) -> tuple[torch.Tensor, ...]:
    """Empty for a tensor that is not sparse."""
    if tensor.layout is torch.strided:
        return ()
    is_compressed = tensor.layout in (torch.sparse_csr, torch.sparse_csc)
    return (tensor._values(),) if tensor.is_sparse else (tensor.values(),) if is_compressed else ()


@or_none
def deny_coalescing() -> bool:
    """As gloo does. Each send and receive of a batch then has a handle of its own."""
    _C10D.FakeProcessGroup.supports_coalescing = property(lambda backend: False)
    return True


@or_none
def let_through_recv(kind: type) -> bool:
    """Makes `recv` return a sender of that type as it is, with no check and no translation."""
    check, translate = c10d._check_not_self_rank, c10d.get_global_rank

    def check_known(group: Any, rank: Any, *args: Any) -> None:
        if type(rank) is not kind:
            check(group, rank, *args)

    def translate_known(group: Any, group_rank: Any) -> Any:
        return group_rank if type(group_rank) is kind else translate(group, group_rank)

    vars(c10d).update(_check_not_self_rank=check_known, get_global_rank=translate_known)
    return True


@or_none
def on_functional_wait(tell: Callable[[torch.Tensor], None]) -> bool:
    """Tells of each tensor whose functional collective is waited for."""
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, tensor: torch.Tensor) -> Any:
        tell(tensor)
        return redispatch(keys & below, tensor)

    hide_from_compiler(kernel.__code__)
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("wait_tensor", kernel, "BackendSelect", with_keyset=True)
    _libraries.append(library)
    return True


@or_none
def after_backward(callback: Callable[[], None]) -> bool:
    """None outside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
    return True


@or_none
def forget_sharding_decisions() -> None:
    """DTensor's caches hold meshes, and a mesh holds the coordinates of its rank."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


@or_none
def spare_stack_traces() -> None:
    """DTensor makes a FakeTensorMode for each new operator, and each keeps a stack to debug by."""
    if (module := sys.modules.get("torch._subclasses.fake_tensor")) is not None:
        quick = {**vars(traceback), "extract_stack": traceback.StackSummary}
        vars(module)["traceback"] = SimpleNamespace(**quick)


@or_none
def share_empty_chunks() -> None:
    """FSDP2 makes an empty tensor for each parameter and each rank that gets no part of it."""
    module: Any = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"]
    original = module._chunk_with_empty

    def chunk(tensor: torch.Tensor, num_chunks: int, dim: int) -> Any:
        # One chunk more than there are rows gives the same rows, and a single empty chunk.
        chunks = original(tensor, min(num_chunks, tensor.size(dim) + 1), dim)
        return chunks + chunks[-1:] * (num_chunks - len(chunks))

    module._chunk_with_empty = chunk


@or_none
def wrap_shape_inference(wrap: Callable[[Any], Any]) -> None:
    """Wraps the method by which DTensor finds an operator's output shapes, if it is imported."""
    owner = sys.modules["torch.distributed.tensor._sharding_prop"].ShardingPropagator
    owner._propagate_tensor_meta_non_cached = wrap(owner._propagate_tensor_meta_non_cached)


@or_none
def shape_question(schema: Any) -> tuple[object, ...] | None:
    """All that the answer of that method depends on. None for an operator that is not torch's."""
    if schema.op.namespace != "aten" or torch._C._len_torch_dispatch_stack():
        return None

    def described(value: Any) -> object:
        if type(value).__name__ == "DTensorSpec":
            return "tensor", value.mesh.device_type, *value.tensor_meta
        return list(map(described, value)) if type(value) in (list, tuple) else value

    settings = (torch.get_default_dtype(), torch.is_autocast_enabled("cpu"))
    keywords = list(schema.kwargs_schema.items())
    return str(schema.op), settings, described(schema.args_schema), described(keywords)
