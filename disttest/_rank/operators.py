"""How to read a Call from the arguments of each c10d operator."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from disttest._platform import torch_private
from disttest._protocol.calls import RECV, SEND, Call, Group

_SCALARS = ("root_rank", "dst", "src", "tag", "async_op", "timeout")
_SPLITS = ("output_split_sizes", "input_split_sizes")


@dataclasses.dataclass(frozen=True)
class _Meaning:
    operation: str
    shown: int
    """The index of the tensors that the report shows."""
    compared: int | None
    """The index of the tensors whose sizes all ranks share. A list of lists allows uneven ones."""
    family: str | None = None


_MEANINGS = {
    "allreduce_": _Meaning("all_reduce", 0, 0),
    "allreduce_coalesced_": _Meaning("all_reduce_coalesced", 0, 0, "all_reduce"),
    "broadcast_": _Meaning("broadcast", 0, 0),
    "reduce_": _Meaning("reduce", 0, 0),
    "allgather_": _Meaning("all_gather", 1, 0),
    "_allgather_base_": _Meaning("all_gather_into_tensor", 1, 1, "all_gather"),
    "allgather_coalesced_": _Meaning("all_gather_coalesced", 1, 1, "all_gather"),
    "allgather_into_tensor_coalesced_": _Meaning("all_gather_coalesced", 1, 1, "all_gather"),
    "gather_": _Meaning("gather", 1, 1),
    "scatter_": _Meaning("scatter", 0, 0),
    "reduce_scatter_": _Meaning("reduce_scatter", 0, 1),
    "_reduce_scatter_base_": _Meaning("reduce_scatter_tensor", 0, 0, "reduce_scatter"),
    "reduce_scatter_tensor_coalesced_": _Meaning(
        "reduce_scatter_coalesced", 0, 0, "reduce_scatter"
    ),
    "alltoall_": _Meaning("all_to_all", 1, None),
    "alltoall_base_": _Meaning("all_to_all_single", 1, 1, "all_to_all"),
    "barrier": _Meaning("barrier", 0, None),
    "monitored_barrier_": _Meaning("monitored_barrier", 0, None),
    "send": _Meaning(SEND, 0, 0),
    "recv_": _Meaning(RECV, 0, 0),
    "recv_any_source_": _Meaning(RECV, 0, 0),
}


def _tensors(argument: Any) -> Sequence[torch.Tensor]:
    if not isinstance(argument, list):
        return (argument,)
    return argument[0] if argument and isinstance(argument[0], list) else argument


class Reader:
    """For one operator. `key` runs for every call, `describe` once for each distinct key."""

    def __init__(self, found: torch_private.Operator, meaning: _Meaning) -> None:
        self.operator = found
        self._meaning = meaning
        self._index = index = {name: at for at, name in enumerate(found.arguments)}
        self.group_index = index["process_group"]
        self._reduce_op_index = index.get("reduce_op")
        self._scalars = operator.itemgetter(*(index[name] for name in _SCALARS if name in index))
        self._splits = [index[name] for name in _SPLITS if name in index]
        compared = meaning.compared
        self._also_compared = None if compared == meaning.shown else compared

    def first_tensor(self, args: tuple[Any, ...]) -> torch.Tensor:
        return _tensors(args[self._meaning.shown])[0]

    def key(self, args: tuple[Any, ...]) -> Hashable:
        """Equal for two calls on one group only if they have the same description."""
        args += self.operator.defaults[len(args) :]
        tensors = _tensors(args[self._meaning.shown])
        shapes = [tensor.shape for tensor in tensors]
        if self._also_compared is not None:
            shapes += [tensor.shape for tensor in _tensors(args[self._also_compared])]
        return (
            self,
            tensors[0].dtype,
            tensors[0].is_cpu,
            self._scalars(args),
            None if self._reduce_op_index is None else args[self._reduce_op_index].op(),
            bool(self._splits) and self._is_uneven(args),
            *shapes,
        )

    def describe(self, args: tuple[Any, ...], group: Group | None) -> Call:
        args += self.operator.defaults[len(args) :]
        given = dict(zip(self.operator.arguments, args, strict=True))
        meaning = self._meaning
        carries_data = not meaning.operation.endswith("barrier")
        tensors = _tensors(args[meaning.shown]) if carries_data else ()

        def global_rank(name: str) -> int | None:
            rank = given.get(name)
            if rank is None or group is None or not 0 <= rank < len(group.members):
                return rank
            return group.members[rank]  # type: ignore[no-any-return]

        family = meaning.family or meaning.operation
        milliseconds = given.get("timeout", -1)
        return Call(
            operation=meaning.operation,
            family=family,
            group=group,
            shapes=tuple(tuple(tensor.shape) for tensor in tensors),
            counts=self._counts(args),
            dtype=str(tensors[0].dtype).removeprefix("torch.") if tensors else None,
            root=global_rank("root_rank"),
            reduce_op=(
                torch_private.reduce_op_name(given["reduce_op"].op())
                if "reduce_op" in given
                else None
            ),
            peer=global_rank("dst" if family == SEND else "src"),
            tag=given.get("tag", 0),
            timeout=milliseconds / 1000 if milliseconds > 0 else None,
            blocking=family not in (SEND, RECV) and not given.get("async_op", False),
        )

    def peer_in_group(self, args: tuple[Any, ...]) -> int | None:
        at = self._index.get("dst", self._index.get("src"))
        return None if at is None else int(args[at])

    def _is_uneven(self, args: tuple[Any, ...]) -> bool:
        return any(args[at] for at in self._splits)

    def _counts(self, args: tuple[Any, ...]) -> tuple[int, ...] | None:
        if self._meaning.compared is None or self._is_uneven(args):
            return None
        counts = [math.prod(tensor.shape) for tensor in _tensors(args[self._meaning.compared])]
        one_for_each_rank = self._also_compared is not None
        return tuple(counts[:1] if one_for_each_rank and len(set(counts)) == 1 else counts)


def readers() -> list[Reader]:
    """Leaves out an operator that this torch lacks, or gives other arguments."""
    found = []
    for name, meaning in _MEANINGS.items():
        c10d_operator = torch_private.find_operator(name)
        names = set(c10d_operator.arguments if c10d_operator else ())
        if c10d_operator and "process_group" in names and not names.isdisjoint(_SCALARS):
            found.append(Reader(c10d_operator, meaning))
    return found
