"""The ranks of a gang that are on this host, with their lease and their folders."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from disttest._config import environment, process_context
from disttest._frozen import frozen
from disttest._gang.member import ForkedMember, Member
from disttest._gang.spec import GangSpec
from disttest._gang.zygotes import Zygotes
from disttest._platform import infrastructure
from disttest._platform.gpu import placement
from disttest._platform.gpu.leases import Lease
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._protocol.imports import HolderSpec
from disttest._protocol.places import Place, ranks_by_node
from disttest._zygote.client import Zygote


@frozen
class RankOrders:
    """What a host needs to know to fork its part of a gang."""

    spec: GangSpec
    node: int | None
    """The host's own; None if it has all the ranks."""
    store: tuple[str, int] | None
    seed: int
    seed_per_rank: bool
    absl_flags: tuple[str, ...]
    coverage: Mapping[str, Any] | None
    pytest_options: Mapping[str, Any]

    @property
    def ranks(self) -> range:
        spec = self.spec
        return range(spec.members) if self.node is None else ranks_by_node(spec.layout)[self.node]

    @property
    def gpu_users(self) -> int:
        return self.spec.size if self.node is None else len(self.ranks)


class HostRanks(Protocol):
    """One host's part of a gang. `begin` and `members` come first, and `close` last."""

    @property
    def shared_gpu_note(self) -> str | None: ...

    @property
    def has_news(self) -> bool:
        """Whether a member has an event that no descriptor will announce."""

    def begin(self) -> None:
        """Starts the forks, so that all hosts work on theirs at once."""

    def members(self) -> Sequence[Member]: ...

    def filenos(self) -> list[int]: ...

    def read(self, readable: Collection[int]) -> None: ...

    def close(self) -> None:
        """Returns when none of its ranks, and no descendant of one, is left."""


class LocalRanks:
    """The part of a gang that this host's zygotes fork."""

    def __init__(
        self,
        orders: RankOrders,
        folder: Path,
        imports: Zygotes,
        zygotes: Sequence[Zygote],
        lease: Lease | None,
        live_output: bool,
    ) -> None:
        self._orders = orders
        self._folder = folder
        self._imports = imports
        self.zygotes = zygotes
        self._live_output = live_output
        self._members: list[ForkedMember] = []
        self._simulated_nodes = len(orders.spec.layout) if orders.node is None else 1
        self._placement = None
        self._holdings = contextlib.ExitStack()
        if lease is not None:
            self._placement = placement.Placement(
                lease.devices, orders.gpu_users, self._simulated_nodes
            )
            self._holdings.callback(lease.release)
        self._holdings.callback(remove_tree, folder)
        self.close = self._holdings.close

    @property
    def shared_gpu_note(self) -> str | None:
        return self._placement.note if self._placement else None

    @property
    def has_news(self) -> bool:
        return any(zygote.exit_codes for zygote in self.zygotes)

    def begin(self) -> None:
        infrastructure.require_open_files(len(self._orders.ranks))
        infrastructure.require_room(self._folder.parent)
        for zygote in self.zygotes:
            self._holdings.callback(zygote.sweep)
        try:
            # All holders are set to work before the first is waited for.
            for order in [self.with_libraries(self.order_for(rank)) for rank in self._orders.ranks]:
                self._members.append(member := self._fork(order))
                self._holdings.callback(member.close)
        except OSError as error:
            raise infrastructure.InfrastructureFailure.of(error, "start the ranks") from None

    def members(self) -> Sequence[ForkedMember]:
        return self._members

    def filenos(self) -> list[int]:
        return [zygote.fileno() for zygote in self.zygotes]

    def read(self, readable: Collection[int]) -> None:
        for zygote in self.zygotes:
            if zygote.fileno() in readable:
                zygote.read()
            zygote.check_awake()

    def order_for(self, rank: int) -> commands.Fork:
        orders, spec = self._orders, self._orders.spec
        place = Place.of(rank, spec.layout)
        number = None if spec.single_process else rank
        return commands.Fork(
            rank=number,
            size=spec.members,
            files=commands.RankFiles(self._folder / f"rank-{rank}"),
            scratch=self._imports.scratch.root,
            holder=HolderSpec(number, self._variables(place), spec.torch_spawn is None, spec.phase),
            seed=orders.seed,
            seed_per_rank=orders.seed_per_rank,
            absl_flags=orders.absl_flags,
            coverage=orders.coverage,
            pytest_options=orders.pytest_options,
            place=place,
            gpu=self._placement.index(place) if self._placement and orders.store else None,
        )

    def with_libraries(self, order: commands.Fork) -> commands.Fork:
        holder = self._imports.hold(self.zygote_of(order), order.holder)
        return dataclasses.replace(order, holder=holder)

    def zygote_of(self, order: commands.Fork) -> Zygote:
        return self.zygotes[order.place.rank % len(self.zygotes)]

    def _fork(self, order: commands.Fork) -> ForkedMember:
        prefix = "" if order.rank is None else f"[rank {order.rank}] "
        return ForkedMember(self.zygote_of(order), order, prefix if self._live_output else None)

    def _variables(self, place: Place) -> dict[str, str]:
        spec, gpus = self._orders.spec, self._placement
        variables = dict(spec.torch_spawn.variables if spec.torch_spawn else ())
        if self._orders.store is None:  # These choose their devices themselves.
            return variables | (
                gpus.variables_for_own_choice(place, spec.single_process) if gpus else {}
            )
        address, port = self._orders.store
        variables |= environment.rank_variables(place, port, address)
        variables |= gpus.variables(place) if gpus else {}
        variables |= {} if spec.init else {environment.AGENT_STORE_VARIABLE: "True"}
        if self._orders.node is not None and process_context.current.is_srun_task:
            variables |= environment.slurm_variables(place)
        if self._simulated_nodes > 1:
            folder = self._imports.scratch.make_temporary_folder() / f"n{place.node}"
            folder.mkdir(exist_ok=True)
            variables["TMPDIR"] = str(folder)
        return variables
