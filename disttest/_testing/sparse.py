"""Random sparse tensors, and a coalesce that checks torch's work."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def random_sparse(
    size: Sequence[int], sparse_dim: int, nnz: int, uncoalesced: bool, device: torch.device | str
) -> torch.Tensor:
    if not 0 <= sparse_dim <= len(size):
        raise ValueError(f"sparse_dim must be 0 to {len(size)} for size {size}, not {sparse_dim}")
    if nnz < 0:
        raise ValueError(f"nnz must be 0 or more, not {nnz}")
    if nnz > 0 and 0 in size[:sparse_dim]:
        raise AssertionError(f"size {size} has an empty sparse dimension, so nnz must be 0")
    indices = torch.empty(sparse_dim, nnz, dtype=torch.int64)
    for row, extent in zip(indices, size, strict=False):
        row.random_(max(extent, 1))
    if uncoalesced:
        indices = indices.repeat(1, 2)
    values = torch.randn(indices.shape[1], *size[sparse_dim:])
    tensor = torch.sparse_coo_tensor(
        indices, values, tuple(size), device=device, check_invariants=True
    )
    return tensor if uncoalesced else tensor.coalesce()


def entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of the indices and values as stored; torch's public accessors refuse duplicates."""
    return tensor._indices().clone(), tensor._values().clone()


def checked_coalesce(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.coalesce()`, held against a result that is worked out without it."""
    if not tensor.is_sparse:
        raise TypeError(f"expected a sparse COO tensor, not one of layout {tensor.layout}")
    indices, values = (part.cpu() for part in entries(tensor))
    coalesced = tensor.coalesce()
    if not coalesced.is_coalesced():
        raise AssertionError("coalesce() did not mark its result as coalesced")
    if coalesced.shape != tensor.shape:
        raise AssertionError(f"coalesce() changed the shape to {list(coalesced.shape)}")

    # Equal shapes, indices and values make the dense forms equal, and those may not fit in memory.
    positions = [tuple(column) for column in indices.t().tolist()]
    slot_of = {position: slot for slot, position in enumerate(sorted(set(positions)))}
    if [tuple(column) for column in coalesced.indices().t().tolist()] != list(slot_of):
        raise AssertionError("coalesce() did not give the sorted, distinct indices of its input")
    slots = torch.tensor([slot_of[position] for position in positions], dtype=torch.int64)

    def summed(parts: torch.Tensor) -> torch.Tensor:
        return parts.new_zeros(len(slot_of), *parts.shape[1:]).index_add_(0, slots, parts)

    actual, expected = coalesced.values().detach().cpu(), summed(values)
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    if values.is_floating_point() or values.is_complex():
        # The order of the additions is free, and each one may round.
        additions = summed(torch.ones_like(values, dtype=torch.float64)) - 1
        slack = additions * torch.finfo(values.dtype).eps * summed(values.abs().double())
        right |= (actual - expected).abs() <= slack
    if not right.all():
        raise AssertionError(f"coalesce() gave the values {actual}, not the sums {expected}")
    return coalesced
