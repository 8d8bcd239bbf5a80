"""What the name of a backend says: a plain one, `gloo_cuda`, or pairs such as `cuda:nccl`."""

from __future__ import annotations


def canonical(backend: str) -> str:
    """torch reads a backend's name in any letter case, and so everything here does."""
    return backend.lower()


def torch_name(backend: str) -> str:
    return "gloo" if backend.lower() == "gloo_cuda" else backend


def parts(backend: str) -> list[str]:
    """The backends that torch must have for it."""
    return [pair.rpartition(":")[2] for pair in torch_name(backend).lower().split(",")]


def uses_gpus(backend: str) -> bool:
    return backend.lower() in ("nccl", "gloo_cuda") or "cuda:" in backend.lower()
