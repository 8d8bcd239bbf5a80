"""How to read a Call from the arguments of each c10d operator."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from disttest import _backends
from disttest._frozen import frozen
from disttest._observer import layouts
from disttest._torch import dispatcher
from disttest._trace.calls import Call, Family, Group, Layout, Splits

_SCALARS = ("root_rank", "dst", "src", "tag", "async_op", "timeout")
_SPLITS = ("output_split_sizes", "input_split_sizes")


@frozen
class _Meaning:
    """What an operator does, and which of its arguments tell about it."""

    operation: str
    family: Family
    shown: int
    """The index of the tensors that the report shows."""
    compared: int | None
    """The index of the tensors whose sizes all ranks share. A list of lists allows uneven ones."""


_MEANINGS = {
    "allreduce_": _Meaning("all_reduce", Family.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": _Meaning("all_reduce_coalesced", Family.ALL_REDUCE, 0, 0),
    "broadcast_": _Meaning("broadcast", Family.BROADCAST, 0, 0),
    "reduce_": _Meaning("reduce", Family.REDUCE, 0, 0),
    "allgather_": _Meaning("all_gather", Family.ALL_GATHER, 1, 0),
    "_allgather_base_": _Meaning("all_gather_into_tensor", Family.ALL_GATHER, 1, 1),
    "allgather_coalesced_": _Meaning("all_gather_coalesced", Family.ALL_GATHER, 1, 1),
    "allgather_into_tensor_coalesced_": _Meaning("all_gather_coalesced", Family.ALL_GATHER, 1, 1),
    "gather_": _Meaning("gather", Family.GATHER, 1, 1),
    "gather_into_tensor_": _Meaning("gather_into_tensor", Family.GATHER, 1, 1),
    "scatter_": _Meaning("scatter", Family.SCATTER, 0, 0),
    "reduce_scatter_": _Meaning("reduce_scatter", Family.REDUCE_SCATTER, 0, 1),
    "_reduce_scatter_base_": _Meaning("reduce_scatter_tensor", Family.REDUCE_SCATTER, 0, 0),
    "reduce_scatter_tensor_coalesced_": _Meaning(
        "reduce_scatter_coalesced", Family.REDUCE_SCATTER, 0, 0
    ),
    "alltoall_": _Meaning("all_to_all", Family.ALL_TO_ALL, 1, None),
    "alltoall_base_": _Meaning("all_to_all_single", Family.ALL_TO_ALL, 1, 1),
    "barrier": _Meaning("barrier", Family.BARRIER, 0, None),
    "monitored_barrier_": _Meaning("monitored_barrier", Family.MONITORED_BARRIER, 0, None),
    "send": _Meaning("send", Family.SEND, 0, 0),
    "recv_": _Meaning("recv", Family.RECV, 0, 0),
    "recv_any_source_": _Meaning("recv", Family.RECV, 0, 0),
}
NAMES = sorted({each.operation for each in _MEANINGS.values()})
_MIND_LAYOUTS = frozenset().union(*(each.ignores_strides for each in _backends.KNOWN.values()))


def _tensors(argument: Any) -> Sequence[torch.Tensor]:
    if not isinstance(argument, list):
        return (argument,)
    return argument[0] if argument and isinstance(argument[0], list) else argument


class Reader:
    """The reader of one operator's arguments. `key` runs for each call, `describe` for each key."""

    def __init__(self, found: dispatcher.Operator) -> None:
        self.operator = found
        self._meaning = meaning = _MEANINGS[found.name]
        self._index = index = {name: at for at, name in enumerate(found.arguments)}
        self.group_index = index["process_group"]
        self._reduce_op_index = index.get("reduce_op")
        self._scalars = operator.itemgetter(*(index[name] for name in _SCALARS if name in index))
        self._splits = [index[name] for name in _SPLITS if name in index]
        self._is_all_to_all = meaning.family == Family.ALL_TO_ALL
        self._minds_layout = found.name in _MIND_LAYOUTS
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
            self._is_all_to_all and self._split_key(args),
            self._minds_layout and layouts.key(self.operator.name, args),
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

        family = meaning.family
        sends, receives = self._read_splits(args, group)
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
                dispatcher.reduce_op_name(given["reduce_op"].op()) if "reduce_op" in given else None
            ),
            peer=global_rank("dst" if family == Family.SEND else "src"),
            tag=given.get("tag", 0),
            sends=sends,
            receives=receives,
            timeout=milliseconds / 1000 if milliseconds > 0 else None,
            blocking=family not in (Family.SEND, Family.RECV) and not given.get("async_op", False),
        )

    def read_layouts(
        self, call: Call, args: tuple[Any, ...], member: int, size: int
    ) -> tuple[Layout, ...]:
        name, rules = self.operator.name, call.rules
        # For a GPU's tensors gloo works on copies.
        is_minded = name in rules.ignores_strides and (
            rules.on_stream or self.first_tensor(args).is_cpu
        )
        return layouts.describe(name, call, args, member, size) if is_minded else ()

    def peer_in_group(self, args: tuple[Any, ...]) -> int | None:
        at = self._index.get("dst", self._index.get("src"))
        return None if at is None else int(args[at])

    def _split_key(self, args: tuple[Any, ...]) -> Hashable:
        outputs = (tensor.shape for tensor in _tensors(args[0]))
        return (*outputs, *(tuple(args[at]) for at in self._splits))

    def _read_splits(
        self, args: tuple[Any, ...], group: Group | None
    ) -> tuple[Splits, Splits] | tuple[None, None]:
        """What an all_to_all sends to each member, and what it expects from each."""
        if not self._is_all_to_all or group is None:
            return None, None
        size = len(group.members)
        if self._splits:
            outputs, inputs = (args[at] for at in self._splits)
            sides = _rows(args[1], inputs, size), _rows(args[0], outputs, size)
        else:
            sides = _whole_tensors(args[1]), _whole_tensors(args[0])
        # Where a list has the wrong length, the backend says so.
        return sides if all(len(side.sizes) == size for side in sides) else (None, None)

    def _is_uneven(self, args: tuple[Any, ...]) -> bool:
        return any(args[at] for at in self._splits)

    def _counts(self, args: tuple[Any, ...]) -> tuple[int, ...] | None:
        if self._meaning.compared is None or self._is_uneven(args):
            return None
        counts = [math.prod(tensor.shape) for tensor in _tensors(args[self._meaning.compared])]
        one_for_each_rank = self._also_compared is not None
        return tuple(counts[:1] if one_for_each_rank and len(set(counts)) == 1 else counts)


def _rows(tensor: torch.Tensor, given: Sequence[int], size: int) -> Splits:
    length, *row = tensor.shape or (1,)
    return Splits(tuple(given) or (length // size,) * size, math.prod(row))


def _whole_tensors(tensors: Sequence[torch.Tensor]) -> Splits:
    return Splits(tuple(tensor.numel() for tensor in tensors))
