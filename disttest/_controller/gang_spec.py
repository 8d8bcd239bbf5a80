"""What a gang is to be, as a value."""

from __future__ import annotations

from typing import NamedTuple


class TorchSpawn(NamedTuple):
    """The moment at which one of torch's test classes would have spawned its processes."""

    case: type
    variables: tuple[tuple[str, str], ...]
    """The whole environment that they would have been given."""


class GangSpec(NamedTuple):
    """All that a gang is started from. Tests with equal specs can share one."""

    backend: str
    size: int
    single_process: bool = False
    """Then `size` only says how many GPUs to lend it."""
    init: bool = True
    own_gpus: bool = False
    torch_spawn: TorchSpawn | None = None
    """Such ranks get no group and no variables of ours."""
    sanitize: bool = False

    @property
    def name(self) -> str:
        return f"{self.backend}-w{self.size}"

    @property
    def members(self) -> int:
        return 1 if self.single_process else self.size

    @property
    def has_rank_variables(self) -> bool:
        return self.torch_spawn is None and not self.single_process
