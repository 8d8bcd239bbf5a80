"""Checks, before any rank is forked, that this torch and this machine can run a backend."""

from __future__ import annotations

import functools
from typing import NamedTuple

from disttest import _backends
from disttest._gang.spec import GangSpec
from disttest._platform.gpu import devices, placement


class Unavailable(NamedTuple):
    """The reason why a backend cannot run here."""

    message: str
    is_unknown: bool = False
    """A mistake wherever it is written, so never a reason to skip."""
    is_infrastructure: bool = False


class Availability:
    """What this torch and this machine have to offer."""

    def __init__(self, share_gpu: bool | None, nodes_are_real: bool = False) -> None:
        self._nodes_are_real = nodes_are_real
        self._share_gpu = share_gpu
        self._why_none: str | None = None

    @functools.cached_property
    def gpus(self) -> list[str]:
        try:
            return devices.visible()
        except devices.NvmlError as error:
            if not error.lacks_driver:
                raise
            self._why_none = str(error)
            return []

    def gpus_needed(self, spec: GangSpec) -> int:
        if not _backends.uses_gpus(spec.backend):
            return 0
        return placement.devices_needed(self._ranks_here(spec), len(self.gpus), self._share_gpu)

    def obstacle(self, spec: GangSpec) -> Unavailable | None:
        if (needed := self.gpus_needed(spec)) and needed > len(self.gpus):
            message = placement.shortage(spec.backend, needed, len(self.gpus))
            unbuilt = _unbuilt(spec.backend)
            if maker := not self.gpus and devices.other_kind():
                message = (
                    f"this torch is built for {maker}'s GPUs, and disttest supports only NVIDIA's. "
                    f"Instead of {spec.backend}, use the backend gloo or nccl_sim, on the CPU"
                )
                return Unavailable(message, is_infrastructure=True)
            reasons = filter(None, [self._why_none, unbuilt and unbuilt.message])
            also = "".join(f". Also, {reason}" for reason in reasons)
            return Unavailable(message + also, is_infrastructure=True)
        return _unbuilt(spec.backend)

    def refusal_to_share(self, spec: GangSpec) -> str | None:
        if spec.own_gpus and 0 < (count := self.gpus_needed(spec)) < self._ranks_here(spec):
            return f"needs a GPU for each of its {spec.size} ranks, but they would share {count}"
        return None

    def _ranks_here(self, spec: GangSpec) -> int:
        return spec.layout[0] if self._nodes_are_real and spec.has_rank_variables else spec.size


@functools.cache
def _unbuilt(backend: str) -> Unavailable | None:
    if backend == _backends.GLOO.name or _backends.named(backend).is_ours:  # Spares an import.
        return None
    import torch
    import torch.distributed as dist

    listed = [name for name in dist.Backend.backend_list if name != "undefined"]
    for name in _backends.parts(backend):
        if _backends.named(name).is_ours or dist.is_backend_available(name):
            continue
        if name in (*listed, *_backends.KNOWN):
            return Unavailable(
                f"backend {name} is not built into torch {torch.__version__}. Install a build "
                "that has it (under Bazel, pass --config=gpu), or use another backend"
            )
        ours = (name for name, each in _backends.KNOWN.items() if each.is_ours)
        built = [*filter(dist.is_backend_available, listed), *ours]
        return Unavailable(
            f"unknown backend {name!r}. This torch has {', '.join(built)}; register a custom "
            "backend in conftest.py, with torch.distributed.Backend.register_backend",
            is_unknown=True,
        )
    kind = _backends.device_type(backend)
    if kind not in ("cpu", "cuda") and not (
        hasattr(torch, kind) and getattr(torch, kind).device_count()
    ):
        return Unavailable(
            f"backend {backend} is for {kind} devices, and torch {torch.__version__} sees none. "
            "Run on a machine that has one, or use the gloo backend",
            is_infrastructure=True,
        )
    if _backends.uses_gpus(backend) and not torch.backends.cuda.is_built():
        return Unavailable(
            f"backend {backend} needs CUDA, which is not built into torch {torch.__version__}. "
            "Install a CUDA build (under Bazel, pass --config=gpu), or use the gloo backend"
        )
    return None
