"""What the checks and the assertions need to know of a tensor, plain or distributed."""

from __future__ import annotations

import ctypes
import hashlib
import math
import sys
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    bits = _bits(tensor)
    memory = (ctypes.c_char * bits.numel()).from_address(bits.data_ptr())
    return hashlib.sha1(memory, usedforsecurity=False).digest()[:8]


def raw_bytes(tensor: torch.Tensor) -> bytes:
    bits = _bits(tensor)
    return ctypes.string_at(bits.data_ptr(), tensor.nbytes)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    flat = dense.resolve_conj().resolve_neg().reshape(-1).contiguous().cpu()
    return flat.view(torch.uint8) if flat.numel() > 1 else flat.repeat(2).view(torch.uint8)


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's values. A meta or a freed tensor has none."""
    if type(tensor) not in _PLAIN:
        if hasattr(tensor, "trigger_wait"):
            return []  # Its collective may still be writing it.
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [part for each in inner if torch.is_tensor(each) for part in plain_parts(each)]
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return []
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is not torch.strided:
        return [tensor.to_dense()]
    if tensor.is_quantized:
        return [tensor.int_repr()]
    try:
        return [tensor] if tensor.untyped_storage().nbytes() else []
    except NotImplementedError:  # As inside torch.func.vmap.
        return []


def checksum(parts: list[torch.Tensor]) -> torch.Tensor:
    """The sum of their bits: 20 times as quick as `digest`, and it waits for no GPU."""
    sums = []
    for part in parts:
        if part.is_conj() or part.is_neg() or not part.is_contiguous():
            part = part.resolve_conj().resolve_neg().contiguous()
        if size := part.nbytes:
            word = _WORDS[math.gcd(8, size, part.storage_offset() * part.itemsize)]
            sums.append(part.as_strided([part.numel()], [1]).view(word).sum(dtype=word))
    if len({each.device for each in sums}) > 1:
        sums = [each.to(sums[0].device) for each in sums]
    return (torch.stack(sums) if sums else torch.zeros(0, device="cpu")).sum(dtype=torch.int64)
