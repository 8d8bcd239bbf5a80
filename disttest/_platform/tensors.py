"""What the checks and the assertions need to know of a tensor, plain or distributed."""

from __future__ import annotations

import hashlib
import sys
from typing import Any

import torch


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        local = tensor.to_local() if is_dtensor(tensor) else tensor
        plain: torch.Tensor = local.wait() if hasattr(local, "trigger_wait") else local
        return plain.detach()


def replica_ranks(dtensor: Any) -> tuple[int, ...]:
    """The global ranks that hold the same part as this one; none if it is outside the mesh."""
    mesh = dtensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return ()
    pairs = zip(dtensor.placements, coordinates, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in pairs)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def digest(tensor: torch.Tensor) -> bytes:
    """Equal for tensors with the same bits, whatever their layout and device."""
    if tensor.is_meta:
        return b""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    flat = dense.resolve_conj().resolve_neg().reshape(-1).contiguous().cpu()
    bits = flat.view(torch.uint8) if flat.numel() > 1 else flat.repeat(2).view(torch.uint8)
    return hashlib.sha1(bits.numpy().data, usedforsecurity=False).digest()[:8]
