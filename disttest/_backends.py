"""The rules of each backend, as data. One that is not listed gets only those that hold for all."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple


class Peers(enum.Enum):
    """The ranks that must start a call before it can end on a given rank."""

    ALL = enum.auto()
    NONE = enum.auto()
    ROOT = enum.auto()
    TREE = enum.auto()
    """The rank's ancestors and children in a binomial tree."""


class NcclVariant(NamedTuple):
    """How torch drives NCCL for one group. By default, as its old backend does with no device."""

    is_nccl2: bool = False
    """The backend is ProcessGroupNCCL2, which checks tensors by other rules than the old one."""
    is_eager: bool = False
    """The group's communicator is made with the group, and not by its first call."""
    has_pair_communicators: bool = True
    """Unbatched sends and receives go through a communicator of the two ranks' own."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """The rules of one backend."""

    name: str
    """The name by which calls and reports know it. Its variants share one."""
    device: str = "cpu"
    is_known: bool = True
    """If not, a call may or may not run in order with others, and need not be waited for."""
    is_ours: bool = False
    """disttest provides it, so torch need not."""
    has_peers: bool = True
    """False if no other process takes part, so that there is nothing to compare."""
    is_ordered: bool = False
    """The calls on one communicator run one after another, and messages have no tags."""
    on_stream: bool = False
    """A call returns at once, and it is the GPU's stream that waits."""
    cancels_on_drop: bool = False
    """A send or receive is cancelled when its handle is dropped."""
    waits_for: Mapping[str, tuple[Peers, Peers]] = dataclasses.field(default_factory=dict)
    """By family of call, for the root and for the other ranks. Any other call needs all."""
    ignores_strides: frozenset[str] = frozenset()
    """The c10d operators that move the memory of a tensor on `device` as it lies."""
    dtypes: frozenset[str] = frozenset()
    """Those that it can move, where disttest has to know."""
    reducible_dtypes: frozenset[str] = frozenset()


_IN_PLACE = frozenset({"allreduce_", "broadcast_", "reduce_"})
_REDUCE_SCATTERS = frozenset(
    {"reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"}
)
_NCCL_REDUCIBLE = frozenset(
    {"float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"}
    | {"bool", "int8", "uint8", "int32", "int64"}
)

GLOO = Backend(
    "gloo",
    cancels_on_drop=True,
    waits_for={
        "broadcast": (Peers.TREE, Peers.TREE),
        "gather": (Peers.ALL, Peers.ROOT),
        "scatter": (Peers.ALL, Peers.ROOT),
    },
    ignores_strides=_IN_PLACE | _REDUCE_SCATTERS | {"scatter_", "alltoall_base_"},
)
NCCL = Backend(
    "nccl",
    device="cuda",
    is_ordered=True,
    on_stream=True,
    # What a rank only gives may fit in a buffer, and so not hold up its stream.
    waits_for={
        "send": (Peers.NONE, Peers.NONE),
        "broadcast": (Peers.NONE, Peers.ROOT),
        "scatter": (Peers.NONE, Peers.ROOT),
        "gather": (Peers.ALL, Peers.NONE),
        "reduce": (Peers.ALL, Peers.NONE),
    },
    # torch refuses most odd layouts, but not channels_last, and gives NCCL the bare address:
    # see each operation's use of data_ptr in ProcessGroupNCCL.cpp.
    ignores_strides=_IN_PLACE
    | _REDUCE_SCATTERS
    | {"allreduce_coalesced_", "send", "recv_", "scatter_", "gather_", "gather_into_tensor_"}
    | {"allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"}
    | {"allgather_coalesced_", "alltoall_", "alltoall_base_"},
    dtypes=_NCCL_REDUCIBLE | {"float8_e4m3fnuz", "float8_e5m2fnuz"},
    reducible_dtypes=_NCCL_REDUCIBLE,
)
NCCL_SIM = dataclasses.replace(NCCL, name="nccl_sim", device="cpu", is_ours=True, on_stream=False)
DRY_RUN = dataclasses.replace(GLOO, name="dry_run", is_ours=True, ignores_strides=frozenset())
_UNKNOWN = Backend("", is_known=False)

KNOWN = {
    **{each.name: each for each in (GLOO, NCCL_SIM, DRY_RUN)},
    "gloo_cuda": dataclasses.replace(GLOO, device="cuda"),
    # torch 2.14 registers the last three only when they are first used.
    **dict.fromkeys(("nccl", "nccl2", "nccl-lazy", "nccl-legacy"), NCCL),
    **{name: Backend(name, has_peers=False) for name in ("fake", "threaded")},
}


def named(name: str) -> Backend:
    return KNOWN.get(name, _UNKNOWN)


def nccl_variant(name: str, version: tuple[int, int], setting: str, is_bound: bool) -> NcclVariant:
    """`setting` is TORCH_DIST_USE_NCCL2, and `is_bound` whether the group got a `device_id`."""
    # _register_builtin_nccl_backend in each version's distributed_c10d.py.
    by_default = {(2, 14): setting == "1", (2, 15): setting != "0"}.get(version, version > (2, 15))
    is_nccl2 = name in ("nccl2", "nccl-lazy") or (by_default and name != "nccl-legacy")
    # From 2.15, _nccl2_device there binds every such group to a device.
    is_eager = is_bound or (is_nccl2 and version >= (2, 15))
    # LazyBackend::send in LazyBackend.hpp; pointToPoint in ProcessGroupNCCL.cpp.
    return NcclVariant(is_nccl2, is_eager, name == "nccl-lazy" or not (is_nccl2 or is_eager))


def canonical(setting: str) -> str:
    """torch reads a backend's name in any letter case, and so everything here does."""
    return setting.lower()


def torch_name(setting: str) -> str:
    """What `init_process_group` is given for a name, or for pairs such as `cuda:nccl`."""
    return GLOO.name if canonical(setting) == "gloo_cuda" else setting


def parts(setting: str) -> list[str]:
    """The backends that torch must have for it."""
    return [pair.rpartition(":")[2] for pair in canonical(torch_name(setting)).split(",")]


def device_type(setting: str) -> str:
    """Where a test's tensors belong: for pairs, on the device that is not the CPU."""
    if ":" in (name := canonical(setting)):
        devices = (pair.partition(":")[0] for pair in name.split(","))
        return next((each for each in devices if each != "cpu"), "cpu")
    if name in KNOWN:
        return KNOWN[name].device
    import torch.distributed as dist

    dist.is_backend_available(name)  # From torch 2.14, this registers that of a package.
    served = dist.Backend.backend_capability.get(name) or ["cpu"]
    return "cpu" if "cpu" in served else served[0]


def uses_gpus(setting: str) -> bool:
    """Whether it needs NVIDIA's, which disttest leases."""
    return device_type(setting) == "cuda"


def uses(setting: str, backend: Backend) -> bool:
    return any(named(part) is backend for part in parts(setting))
