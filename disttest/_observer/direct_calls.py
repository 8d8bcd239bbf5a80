"""Calls made on a backend object, which pass by torch's dispatcher."""

from __future__ import annotations

import datetime
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from disttest._torch.dispatcher import Operator, flat_tensors

_RENAMED = {
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "all_to_all_single": "alltoall_base_",
    "allreduce_sparse": "allreduce_",
    "barrier": "barrier",
    "gather_single": "gather_into_tensor_",
    "recv_anysource": "recv_any_source_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "send": "send",
}
_NUMBERS = ("root_rank", "dst", "src", "tag")


def operator_name(method: str) -> str:
    return _RENAMED.get(method, f"{method}_")


def as_arguments(
    operator: Operator, group: dist.ProcessGroup, device: str, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """What the operator would have been given for the same call. Each method has several forms."""
    names = list(operator.arguments)
    count = 0 if operator.name == "barrier" else names.index("process_group")
    values = [*args, *(kwargs[name] for name in sorted(kwargs, key=_place_of_keyword))]
    given = dict(zip(names, operator.defaults, strict=True))
    given.update({names[0]: torch.empty(0, device=device), "process_group": group})
    for name, value in zip(names, values[:count], strict=False):
        for _ in range(operator.arguments[name].count("List") - _depth(value)):
            value = [value] if flat_tensors(value) else value
        given[name] = value
    numbers = [name for name in names if name in _NUMBERS]
    lists = [name for name in names if name.endswith("split_sizes")]
    reduce_op: Any = dist.ReduceOp.SUM
    given.update(dict.fromkeys(numbers, 0))
    for value in values[count:]:
        if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
            reduce_op = value
        elif isinstance(value, int):
            given[numbers.pop(0)] = value
        elif isinstance(value, list | tuple):
            given[lists.pop(0)] = list(value)
        else:  # A timeout, or an object with all the options.
            reduce_op = getattr(value, "reduceOp", reduce_op)
            given["root_rank"] = getattr(value, "rootRank", given.get("root_rank"))
            if isinstance(limit := getattr(value, "timeout", value), datetime.timedelta):
                given["timeout"] = limit / datetime.timedelta(milliseconds=1)
    number = int(getattr(reduce_op, "op", reduce_op))
    given["reduce_op"] = SimpleNamespace(op=lambda: number)
    return tuple(given[name] for name in names)


def _place_of_keyword(name: str) -> tuple[bool, bool, bool]:
    """Tensors come first, outputs before inputs, and the tag last."""
    is_tensors = name.startswith(("tensor", "input", "output")) and "split" not in name
    return not is_tensors, name.startswith("input"), name == "tag"


def _depth(value: Any) -> int:
    return 1 + _depth(next(iter(value), None)) if isinstance(value, list | tuple) else 0
