"""The rules of each backend, as data. One that is not listed gets only those that hold for all."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping


class Peers(enum.Enum):
    """The ranks that must start a call before it can end on a given rank."""

    ALL = enum.auto()
    NONE = enum.auto()
    ROOT = enum.auto()
    TREE = enum.auto()
    """The rank's ancestors and children in a binomial tree."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """The rules of one backend."""

    name: str
    """The name by which calls and reports know it. Its variants share one."""
    device: str = "cpu"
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
    ignores_strides=_IN_PLACE
    | {"scatter_", "alltoall_base_"}
    | {"reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"},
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
    # It refuses most odd layouts, but takes channels_last, and any dense one for a transfer.
    ignores_strides=_IN_PLACE | {"send", "recv_"},
    dtypes=_NCCL_REDUCIBLE | {"float8_e4m3fnuz", "float8_e5m2fnuz"},
    reducible_dtypes=_NCCL_REDUCIBLE,
)
NCCL_SIM = dataclasses.replace(NCCL, name="nccl_sim", device="cpu", is_ours=True, on_stream=False)
DRY_RUN = dataclasses.replace(GLOO, name="dry_run", is_ours=True, ignores_strides=frozenset())
_UNKNOWN = Backend("")

KNOWN = {
    **{each.name: each for each in (GLOO, NCCL_SIM, DRY_RUN)},
    "gloo_cuda": dataclasses.replace(GLOO, device="cuda"),
    # torch 2.14 registers the last three only when they are first used.
    **dict.fromkeys(("nccl", "nccl2", "nccl-lazy", "nccl-legacy"), NCCL),
    **{name: Backend(name, has_peers=False) for name in ("fake", "threaded")},
}


def named(name: str) -> Backend:
    return KNOWN.get(name, _UNKNOWN)


def canonical(setting: str) -> str:
    """torch reads a backend's name in any letter case, and so everything here does."""
    return setting.lower()


def torch_name(setting: str) -> str:
    """What `init_process_group` is given for a name, or for pairs such as `cuda:nccl`."""
    return GLOO.name if canonical(setting) == "gloo_cuda" else setting


def parts(setting: str) -> list[str]:
    """The backends that torch must have for it."""
    return [pair.rpartition(":")[2] for pair in canonical(torch_name(setting)).split(",")]


def uses_gpus(setting: str) -> bool:
    return named(canonical(setting)).device == "cuda" or "cuda:" in canonical(setting)


def uses(setting: str, backend: Backend) -> bool:
    return any(named(part) is backend for part in parts(setting))
