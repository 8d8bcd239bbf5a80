"""Which tensors an operator, or a collective, reads and which it writes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from disttest._observer.memory import Region, tensors_in
from disttest._torch import dispatcher
from disttest._trace.calls import Call, Family

_METADATA_ONLY = frozenset(
    {"_unsafe_view", "is_same_size", "is_set_to", "is_pinned", "record_stream", "_reshape_alias"}
    | {"size", "stride", "numel", "dim", "storage_offset", "is_contiguous", "is_floating_point"}
    | {"is_complex", "result_type", "_has_same_storage_numel", "_assert_tensor_metadata"}
)
_SHAPE_GIVERS = ("other", "the_template")
# These use only the elements that an index picks, which may all lie outside a buffer.
_PICKING_WORDS = ("index", "gather", "scatter", "embedding", "take", "put", "masked")
_UNLIKELY = 113
_IN_PLACE = (Family.ALL_REDUCE, Family.BROADCAST, Family.REDUCE, Family.SEND, Family.RECV)


class Use(NamedTuple):
    """What an operator does with one of its arguments."""

    position: int
    name: str
    writes: bool
    is_partial: bool
    """It uses only the elements that an index picks."""

    def reaches(
        self, region: Region, tensor: torch.Tensor, operator: Any, args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Whether it gets to a region that overlaps the tensor which it was given."""
        if not self.is_partial or region.contains(Region.of(tensor)):
            return True
        return tensor is args[0] and _picks_from(region, operator, args, kwargs, self)


def name_of(operator: Any) -> str:
    return str(operator.__name__.partition(".")[0])


@functools.cache
def uses_of(operator: Any) -> tuple[Use, ...]:
    """Leaves out the arguments of which it only makes a view, or only reads the metadata."""
    name, arguments = name_of(operator), dispatcher.tensor_arguments(operator)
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


def _picks_from(region: Region, operator: Any, args: Any, kwargs: dict[str, Any], use: Use) -> bool:
    """Whether an operator that indexes its first argument gets to an element in the region."""
    tensor = args[0]
    marks = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool, device=tensor.device)
    start = region.start - tensor.untyped_storage().data_ptr()
    marks.as_strided((*region.shape, region.item_size), (*region.strides, 1), start).fill_(True)
    own = Region.of(tensor)
    inside = marks.as_strided(own.shape, own.strides, tensor.storage_offset() * own.item_size)
    # The operator is tried on a copy that shows where it has been.
    with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError):
        copy = torch.full_like(tensor, _UNLIKELY) if use.writes else inside.to(tensor.dtype)
        result = operator(copy, *args[1:], **kwargs)
        if use.writes:
            return bool((copy.ne(_UNLIKELY) & inside).any())
        return any(bool(each.count_nonzero()) for each in dispatcher.flat_tensors(result)[:1])
    return False


def of_collective(
    call: Call, args: tuple[Any, ...], rank: int
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each tensor, and whether the call writes it."""
    if not call.shapes:  # A barrier.
        return
    if call.family in _IN_PLACE:
        is_root = call.root == rank
        only_gives = {Family.SEND: True, Family.BROADCAST: is_root, Family.REDUCE: not is_root}
        writes = not only_gives.get(call.family, False)
        yield from ((tensor, writes) for tensor in tensors_in(args[0]))
    else:
        yield from ((tensor, True) for tensor in tensors_in(args[0]))
        yield from ((tensor, False) for tensor in tensors_in(args[1]))
