"""Checks, before any rank is forked, that this torch and this machine can run a backend."""

from __future__ import annotations

import functools
from typing import NamedTuple

from disttest._config import backend_names
from disttest._controller.gang_spec import GangSpec
from disttest._platform.gpu import devices, placement


class Unfitness(NamedTuple):
    """The reason why a backend cannot run here."""

    message: str
    is_unknown: bool = False
    """A mistake wherever it is written, so never a reason to skip."""
    is_infrastructure: bool = False


class Backends:
    """What this torch and this machine have to offer."""

    def __init__(self, share_gpu: bool | None) -> None:
        self._share_gpu = share_gpu

    @functools.cached_property
    def gpus(self) -> list[str]:
        return devices.visible()

    def gpus_needed(self, spec: GangSpec) -> int:
        if not backend_names.uses_gpus(spec.backend):
            return 0
        return placement.devices_needed(spec.size, len(self.gpus), self._share_gpu)

    def obstacle(self, spec: GangSpec) -> Unfitness | None:
        if (needed := self.gpus_needed(spec)) and needed > len(self.gpus):
            message = placement.shortage(spec.backend, needed, len(self.gpus))
            unbuilt = _unbuilt(spec.backend)
            also = f". Also, {unbuilt.message}" if unbuilt else ""
            return Unfitness(message + also, is_infrastructure=True)
        return _unbuilt(spec.backend)

    def refusal_to_share(self, spec: GangSpec) -> str | None:
        if spec.own_gpus and 0 < (count := self.gpus_needed(spec)) < spec.size:
            return f"needs a GPU for each of its {spec.size} ranks, but they would share {count}"
        return None


@functools.cache
def _unbuilt(backend: str) -> Unfitness | None:
    if backend == "gloo":  # Spares a plain pytest controller the import.
        return None
    import torch
    import torch.distributed as dist

    known = [name for name in dist.Backend.backend_list if name != "undefined"]
    for name in backend_names.parts(backend):
        if name not in known:
            built = [each for each in known if dist.is_backend_available(each)]
            return Unfitness(
                f"unknown backend {name!r}. This torch has {', '.join(built)}; register a custom "
                "backend in conftest.py, with torch.distributed.Backend.register_backend",
                is_unknown=True,
            )
        if not dist.is_backend_available(name):
            return Unfitness(
                f"backend {name} is not built into torch {torch.__version__}. Install a build "
                "that has it (under Bazel, pass --config=gpu), or use another backend"
            )
    if backend_names.uses_gpus(backend) and not torch.backends.cuda.is_built():
        return Unfitness(
            f"backend {backend} needs CUDA, which is not built into torch {torch.__version__}. "
            "Install a CUDA build (under Bazel, pass --config=gpu), or use the gloo backend"
        )
    return None
