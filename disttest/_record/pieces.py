"""Reads what a rank has of tensors, gradients and settings. It issues no collective."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from disttest._platform import tensors
from disttest._record.entries import Piece
from disttest._record.sketch import Sketch
from disttest._torch import training

_ranks_by_mesh = weakref.WeakKeyDictionary[Any, torch.Tensor]()


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def piece_of(tensor: Any) -> Piece | None:
    """None if this rank has no values of it."""
    shape, places, peers, share = tuple(tensor.shape), None, (), 1.0
    if tensors.is_dtensor(tensor):
        if tensor.device_mesh.get_coordinate() is None:
            return None
        places, peers, share = _layout(tensor)  # type: ignore[assignment]
    local = tensors.local_part(tensor)
    with training.unobserved():
        if local.numel() and not (parts := tensors.plain_parts(local)):
            return None
        if local.numel():
            (local,) = parts
        if places is not None and tuple(map(len, places)) != local.shape:
            raise ValueError(
                f"a part of shape {list(local.shape)} does not fit {tensor.placements}"
            )
        checksum, epsilon = int(tensors.checksum([local])), epsilon_of(local.dtype)
        if local.is_complex():
            local, shape = torch.view_as_real(local.resolve_conj()), (*shape, 2)
            places = places and [*places, torch.arange(2, device="cpu")]
        # A GPU may multiply float32 in fewer bits.
        is_narrow = epsilon >= epsilon_of(torch.float32) and local.is_cpu
        values = Sketch.of(local.float() if is_narrow else local.double(), shape, places)
    return Piece(values if share == 1 else values * share, peers, checksum, epsilon)


def note_meshes(parameters: Iterable[Any]) -> None:
    """Keeps their ranks, which a slice of a mesh cannot tell once its group has been destroyed."""
    with training.unobserved():
        for mesh in {each.device_mesh for each in parameters if tensors.is_dtensor(each)}:
            if mesh.get_coordinate() is not None:
                _ranks_by_mesh[mesh] = mesh.mesh


def as_tensor(value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    is_real = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    with training.unobserved():
        return torch.from_numpy(numpy.array(value, float if is_real else None))


def pieces_in(state: Mapping[str, object]) -> dict[str, Piece | None]:
    held = {
        key: each for key, each in state.items() if isinstance(each, torch.Tensor | int | float)
    }
    return {key: piece_of(as_tensor(each)) for key, each in held.items()}


def gradients_of(parameters: list[torch.Tensor]) -> dict[int, tuple[Piece | None, float]]:
    return {
        id(each): (None if each.grad is None else piece_of(each.grad), gradient_norm(each))
        for each in parameters
    }


@training.unobserved()
def gradient_norm(parameter: torch.Tensor) -> float:
    parts = () if parameter.grad is None else tensors.plain_parts(parameter.grad)
    wide = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in parts)
    return sum(float(torch.linalg.vector_norm(each)) for each in wide)


def numbers_in(group: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in group.items():
        if isinstance(value, tuple):
            yield from numbers_in({f"{key}[{at}]": each for at, each in enumerate(value)})
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            yield key, float(tensors.local_part(value))
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            yield key, float(value)


def _layout(dtensor: Any) -> tuple[list[torch.Tensor], tuple[int, ...], float]:
    """The indices of this rank's part, the ranks that have the rest, and its weight in the sum."""
    mesh, share = dtensor.device_mesh, 1.0
    if (ranks := _ranks_by_mesh.get(mesh)) is None:
        ranks = mesh.mesh
    coordinates = mesh.get_coordinate()
    index: list[int | slice] = []
    with training.unobserved():
        places = [torch.arange(length, device="cpu") for length in dtensor.shape]
        for placement, at, size in zip(dtensor.placements, coordinates, ranks.shape, strict=True):
            index.append(at if placement.is_replicate() else slice(None))
            if placement.is_partial():
                if size > 1 and (placement.reduce_op not in ("sum", "avg") or _is_norm(placement)):
                    raise ValueError(f"the parts of a {placement} do not add up")
                share /= size if placement.reduce_op == "avg" else 1
            elif not placement.is_replicate():
                # FSDP2 over tensor parallelism takes its share of each of several blocks.
                count = int(getattr(placement, "split_factor", 1))
                blocks = (_chunk(places[placement.dim], count, each) for each in range(count))
                places[placement.dim] = torch.cat([_chunk(each, size, at) for each in blocks])
        return places, tuple(sorted(ranks[tuple(index)].flatten().tolist())), share


def _is_norm(placement: Any) -> bool:
    return getattr(placement, "norm_type", 1) != 1


def _chunk(indices: torch.Tensor, count: int, at: int) -> torch.Tensor:
    length = -(-len(indices) // count)
    return indices[at * length : (at + 1) * length]
