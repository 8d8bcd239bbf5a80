"""Takes a digest of each value that a rank gives to torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from disttest._observer.call_table import CallTable
from disttest._platform import frames, tensors
from disttest._platform.when_imported import when_imported
from disttest._torch import hooks
from disttest._trace.saves import Item, Saved

__tracebackhide__ = True

# Those of normalisation layers. Each rank has its own under any wrapper, and any rank's will do.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Checkpoints:
    """The hook at the start of `save` and `async_save`, in the thread that calls them."""

    def __init__(
        self, call_table: CallTable, is_on: Callable[[], bool], send: Callable[[object], None]
    ) -> None:
        self._call_table = call_table
        self._is_on = is_on
        self._send = send
        self._saves = weakref.WeakKeyDictionary[dist.ProcessGroup, int]()
        self._ddp_buffers = weakref.WeakKeyDictionary[torch.nn.Module, set[object]]()

    def install(self) -> None:
        hooks.DDP_BUFFERS.wrap(self._note_buffers)
        module = hooks.STATE_TO_SAVE.target.partition(":")[0]
        when_imported(module, lambda: hooks.STATE_TO_SAVE.wrap(self._save))

    def _note_buffers(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def assign_buffers(ddp: Any) -> None:
            original(ddp)
            if ddp.module not in self._ddp_buffers:  # DDP does this in each forward pass.
                self._ddp_buffers[ddp.module] = _buffers_of(ddp)

        return assign_buffers

    def _save(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def state_to_save(*args: Any, **kwargs: Any) -> Any:
            state = original(*args, **kwargs)
            if self._is_on() and not _is_in_background(sys._getframe()):
                self._note_save(state, sys._getframe(1).f_locals)
            return state

        return state_to_save

    @hooks.STATE_TO_SAVE.guard(None)
    def _note_save(self, state: dict[str, Any], arguments: Mapping[str, Any]) -> None:
        from torch.distributed.checkpoint import DefaultSavePlanner

        group, planner = arguments["process_group"] or dist.group.WORLD, arguments["planner"]
        is_joint = arguments.get("use_collectives", True) and not arguments["no_dist"]
        if not (is_joint and self._call_table.is_launchers_world()) or group is None:
            return
        if not isinstance(group, dist.ProcessGroup) or group.size() == 1:
            return
        self._saves[group] = count = self._saves.get(group, 0) + 1
        members, site = tuple(dist.get_process_group_ranks(group)), frames.site_of(sys._getframe())
        report = functools.partial(
            self._report, Saved((group.group_name, count), members, site, {})
        )
        if planner is None or type(planner) is DefaultSavePlanner:
            # A planner of its own, since the save may be another process's.
            own = DefaultSavePlanner(getattr(planner, "flatten_state_dict", True))
            try:
                own.set_up_planner(state)
            except ValueError:  # The keys clash, which the save is about to say.
                return
            report(own, own.create_local_plan())
        elif isinstance(planner, DefaultSavePlanner) and not _goes_to_a_process(arguments):
            _after_planning(planner, report)

    @hooks.STATE_TO_SAVE.guard(None)
    def _report(self, saved: Saved, planner: Any, plan: Any) -> None:
        digests: dict[Item, bytes] = {}
        # A planner of the user's may add items whose values it keeps elsewhere.
        for index in (each.index for each in plan.items if each.index.fqn in planner.state_dict):
            item = index.fqn, tuple(index.offset or ())
            if self._must_agree(index.fqn, planner.state_dict[index.fqn], len(saved.members)):
                look_up = planner.lookup_object
                with contextlib.suppress(Exception):  # Pickling runs the user's code.
                    digests[item] = _digest(look_up(index))
        self._send(saved._replace(digests=digests))

    def _must_agree(self, key: str, value: Any, size: int) -> bool:
        if tensors.is_dtensor(value) and value.device_mesh.size() == size:
            if all(each.is_shard() for each in value.placements):
                return False  # No other rank has this part.
        elif isinstance(value, torch.Tensor):
            likeness = _likeness(key, value)
            is_ddps = any(likeness in each for each in self._ddp_buffers.values())
            return not is_ddps and likeness[0] not in _STATISTICS
        return True


@hooks.DDP_BUFFERS.guard(set())
def _buffers_of(ddp: Any) -> set[object]:
    """But for those that it has been told to ignore."""
    return {_likeness(*each) for each in ddp.named_module_buffers.items()}


def _likeness(name: str, tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    """What stays the same when a buffer is copied, and its name is given another prefix."""
    return name.rpartition(".")[2], tuple(tensor.shape)


def _is_in_background(frame: FrameType) -> bool:
    """Whether this is the `save` that `async_save` has left to a thread."""
    modules = (each.f_globals.get("__name__", "") for each in frames.outward(frame))
    return any(name.startswith("torch.distributed.checkpoint._async") for name in modules)


def _goes_to_a_process(arguments: Mapping[str, Any]) -> bool:
    return getattr(arguments.get("async_checkpointer_type"), "name", "") == "PROCESS"


def _after_planning(planner: Any, report: Callable[[Any, Any], None]) -> None:
    """A subclass may rename or drop keys, and its methods must run only once."""
    if "create_local_plan" in vars(planner):
        return

    def create_local_plan() -> Any:
        del planner.create_local_plan
        plan = planner.create_local_plan()
        report(planner, plan if plan.usable else planner.plan)
        return plan

    planner.create_local_plan = create_local_plan


def _digest(value: object) -> bytes:
    _Canonical(data := io.BytesIO()).dump(value)
    return hashlib.sha1(data.getbuffer(), usedforsecurity=False).digest()[:8]


class _Canonical(pickle.Pickler):
    """A pickler that gives equal values the same bytes, whatever their order, device or sharing."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.Tensor):
            bits = tensors.digest(tensors.local_part(value))
            return f"{value.dtype} {tuple(value.shape)} {bits.hex()}"
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, set | frozenset | dict):
            parts = value.items() if isinstance(value, dict) else value
            return b"".join(sorted(map(_digest, parts))).hex()
        return None
