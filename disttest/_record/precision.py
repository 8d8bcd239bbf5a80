"""The precision in which a module computes, which may be coarser than its dtype's."""

from __future__ import annotations

import torch
from torch import nn

from disttest._record.pieces import epsilon_of
from disttest._torch import training

_TF32 = 2.0**-10
# Smaller products never take the quick way.
_PROBE_SIDE = 64
_OF_CUDNN = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def epsilon_of_call(module: nn.Module, output: torch.Tensor, is_outermost: bool) -> float:
    device = output.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return epsilon_of(torch.get_autocast_dtype(device))
    least = epsilon_of(output.dtype)
    if output.dtype != torch.float32 or output.is_meta:
        return least
    if device == "cuda" and isinstance(module, _OF_CUDNN) and _cudnn_may_use_tf32():
        return _TF32
    return max(least, _epsilon_of_products(output.device)) if is_outermost else least


def _cudnn_may_use_tf32() -> bool:
    """It may by default. `allow_tf32` cannot be read once this setting has been used."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@training.unobserved()
def _epsilon_of_products(device: torch.device) -> float:
    """Measured, since the settings only permit TF32 or bfloat16, and the hardware may lack them."""
    values = torch.linspace(1, 2, _PROBE_SIDE**2, dtype=torch.float32, device=device)
    values = values.view(_PROBE_SIDE, -1)
    product = values @ torch.eye(_PROBE_SIDE, dtype=torch.float32, device=device)
    return 2 * float((product - values).abs().max())
