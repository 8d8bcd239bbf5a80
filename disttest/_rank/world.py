"""A rank's device, its default group, and the World that its tests are given."""

from __future__ import annotations

import dataclasses
from typing import Any

import pytest
import torch
import torch.distributed as dist

from disttest import _backends
from disttest._config import process_context
from disttest._config.process_context import World
from disttest._protocol import commands
from disttest.errors import ConfigurationError

# `device_id` would silence it, but also make NCCL connect at once, and each new_group need all
# ranks. The rank's device has been set, and the test could not follow the advice anyway.
_BARRIER_WARNING = pytest.mark.filterwarnings(r"ignore:barrier\(\). using the device under")


class RankWorld:
    """What a rank sets up before its first test."""

    def __init__(self, order: commands.Fork, start: commands.Start) -> None:
        self._order = order
        self._start = start
        self._device = torch.device("cpu" if order.gpu is None else f"cuda:{order.gpu}")
        process_context.current.rank_pids = start.pids
        process_context.current.layout = order.place.layout
        if start.replaces_backend:  # A script must choose its device, as under torchrun.
            return
        if order.gpu is not None:
            torch.cuda.set_device(order.gpu)
            torch.cuda.init()
        elif (kind := _backends.device_type(start.backend)) not in ("cpu", "cuda"):
            module = torch.get_device_module(kind)
            self._device = torch.device(kind, order.place.local_rank % module.device_count())
            module.set_device(self._device)

    def make_group(self) -> dist.ProcessGroup | None:
        start, place = self._start, self._order.place
        if start.torch_backend is None:
            return None
        store: dist.Store
        if start.store_file is not None:
            store = dist.FileStore(str(start.store_file), place.size)
        else:
            held = dist.TCPStore(self._order.holder.variables["MASTER_ADDR"], start.held_port or 0)
            store = dist.PrefixStore("disttest", held)
        dist.init_process_group(
            start.torch_backend, store=store, rank=place.rank, world_size=place.size
        )
        return dist.group.WORLD

    def prepare(self, item: pytest.Item) -> None:
        if self._start.torch_backend and _backends.uses(self._start.backend, _backends.NCCL):
            item.add_marker(_BARRIER_WARNING)

    def for_test(self, command: commands.RunTest) -> World:
        place, unshared = self._order.place, self._start.unshared
        folders = self._order.scratch / commands.nodes_folder_name(command.tmp_path)
        (node_tmp_path := folders / str(place.node)).mkdir(parents=True, exist_ok=True)
        if unshared is None:
            command.tmp_path.mkdir(exist_ok=True)
        return (World if unshared is None else _without_tmp_path(unshared))(
            rank=place.rank,
            size=place.size,
            backend=self._start.backend,
            device=self._device,
            tmp_path=command.tmp_path,
            phase=command.phase,
            node=place.node,
            nodes=len(place.layout),
            local_rank=place.local_rank,
            local_size=place.local_size,
            node_tmp_path=node_tmp_path,
        )


def _without_tmp_path(reason: str) -> type[World]:
    class WorldOnSeveralHosts(World):
        """One whose `tmp_path` fails the test, rather than be another folder on each host."""

        def __getattribute__(self, name: str) -> Any:
            __tracebackhide__ = True
            if name == "tmp_path":
                raise ConfigurationError(reason)
            return super().__getattribute__(name)

        def __repr__(self) -> str:
            names = (each.name for each in dataclasses.fields(World) if each.name != "tmp_path")
            return f"World({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    return WorldOnSeveralHosts
