"""Which tensors an operator, or a collective, reads and which it writes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from disttest._observer.memory import tensors_in
from disttest._platform import torch_training
from disttest._trace.calls import Call, Family

_METADATA_ONLY = frozenset(
    {"_unsafe_view", "is_same_size", "is_set_to", "is_pinned", "record_stream", "_reshape_alias"}
    | {"size", "stride", "numel", "dim", "storage_offset", "is_contiguous", "is_floating_point"}
    | {"is_complex", "result_type", "_has_same_storage_numel", "_assert_tensor_metadata"}
)
_SHAPE_GIVERS = ("other", "the_template")
# These use only the elements that an index picks, which may all lie outside a buffer.
_PICKING_WORDS = ("index", "gather", "scatter", "embedding", "take", "put", "masked")
_IN_PLACE = (Family.ALL_REDUCE, Family.BROADCAST, Family.REDUCE, Family.SEND, Family.RECV)


class Use(NamedTuple):
    """What an operator does with one of its arguments."""

    position: int
    name: str
    writes: bool
    is_partial: bool


@functools.cache
def uses_of(operator: Any) -> tuple[Use, ...]:
    """Leaves out the arguments of which it only makes a view, or only reads the metadata."""
    name, arguments = torch_training.tensor_arguments(operator) or ("", ())
    is_factory = name.endswith("_like") or name.startswith(("new_", "sym_"))
    if (
        is_factory
        or name in _METADATA_ONLY
        or torch.Tag.inplace_view in getattr(operator, "tags", ())
    ):
        return ()
    is_partial = any(word in name for word in _PICKING_WORDS)
    return tuple(
        Use(
            each.position,
            each.name,
            each.is_written,
            is_partial and each.name in ("self", "weight"),
        )
        for each in arguments
        if not each.is_viewed and not (name.endswith("_as") and each.name in _SHAPE_GIVERS)
    )


def of_collective(
    call: Call, args: tuple[Any, ...], rank: int
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each tensor, and whether the call writes it."""
    if not call.shapes:  # A barrier, or a call whose arguments are not known.
        return
    if call.family in _IN_PLACE:
        is_root = call.root == rank
        only_gives = {Family.SEND: True, Family.BROADCAST: is_root, Family.REDUCE: not is_root}
        writes = not only_gives.get(call.family, False)
        yield from ((tensor, writes) for tensor in tensors_in(args[0]))
    else:
        yield from ((tensor, True) for tensor in tensors_in(args[0]))
        yield from ((tensor, False) for tensor in tensors_in(args[1]))
