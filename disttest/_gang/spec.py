"""What a gang is to be, as a value."""

from __future__ import annotations

from typing import NamedTuple

from disttest._protocol.places import ranks_by_node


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
    nodes: int = 1
    hosts: tuple[int, ...] = ()
    """The places on each host of a job. If given, the ranks take the first, whatever `nodes` is."""
    phase: int = 0

    @property
    def name(self) -> str:
        nodes = len(self.layout)
        return f"{self.backend}-w{self.size}{f'-n{nodes}' if nodes > 1 else ''}"

    @property
    def layout(self) -> tuple[int, ...]:
        """How many members each node has."""
        if not self.has_rank_variables:
            return (self.members,)
        if not self.hosts:
            return (self.size // self.nodes,) * self.nodes
        taken = (range(each.start, min(each.stop, self.size)) for each in ranks_by_node(self.hosts))
        return tuple(len(ranks) for ranks in taken if ranks)

    @property
    def members(self) -> int:
        return 1 if self.single_process else self.size

    @property
    def has_rank_variables(self) -> bool:
        return self.torch_spawn is None and not self.single_process
