"""What the name of a backend says: a plain one, `gloo_cuda`, or pairs such as `cuda:nccl`."""

from __future__ import annotations

NCCL_SIM = "nccl_sim"
DRY_RUN = "dry_run"
# torch 2.14 has three more implementations, which it registers only when they are first used.
NCCL_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")


def canonical(backend: str) -> str:
    """torch reads a backend's name in any letter case, and so everything here does."""
    return backend.lower()


def torch_name(backend: str) -> str:
    return "gloo" if backend.lower() == "gloo_cuda" else backend


def parts(backend: str) -> list[str]:
    """The backends that torch must have for it."""
    return [pair.rpartition(":")[2] for pair in torch_name(backend).lower().split(",")]


def uses_gpus(backend: str) -> bool:
    return backend.lower() in (*NCCL_NAMES, "gloo_cuda") or "cuda:" in backend.lower()


def uses_nccl(backend: str) -> bool:
    return any(part in NCCL_NAMES for part in parts(backend))


def simulates_nccl(backend: str) -> bool:
    return NCCL_SIM in parts(backend)
