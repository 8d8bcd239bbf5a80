"""Assertions that a model is the same on all ranks, or the same as its plain reference."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from disttest._platform import shards, tensors
from disttest._platform.modules import unwrapped_modules
from disttest._testing.plain_shards import PlainShards, left_out
from disttest._torch import training

__tracebackhide__ = True

_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class _Summary(NamedTuple):
    """What the ranks exchange of one value."""

    part: tuple[int, ...] | None
    """For a DTensor, the ranks that hold the same part of it."""
    content: object


def assert_replicas_equal(obj: object, group: dist.ProcessGroup | None = None) -> None:
    """A module, optimizer, tensor or nested container is exactly the same on all members.

    A DTensor is compared along its replicated mesh dimensions only, and what DDP ignores is left
    out. Call it on every member: if it fails, it fails on all of them alike.
    """
    if dist.get_world_size(group) < 0:
        return  # As with any collective, a rank outside the group has nothing to do.
    values = dict(_values_in(obj, ""))
    summaries = _exchange({name: _summary(value) for name, value in values.items()}, group)
    for name in dict.fromkeys(name for own in summaries.values() for name in own):
        if pair := _odd_pair({rank: own.get(name) for rank, own in summaries.items()}):
            odd, usual = pair
            is_shown = name in values and dist.get_rank() in pair
            shown = _exchange((_plain(values[name]),) if is_shown else (), group)
            how = _difference(shown[odd], shown[usual], f"rank {usual}", len(summaries))
            raise AssertionError(f"{name or 'the value'} differs on rank {odd}: {how}")


def assert_matches_reference(
    parallel: torch.nn.Module,
    reference: torch.nn.Module,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """The parameters and gradients of a wrapped or sharded module equal those of the plain one.

    A plain tensor that is a shard is placed by its values. The tolerances default to those of
    `torch.testing.assert_close`. Call it on every rank: if it fails, it fails on all of them alike.
    """
    for name, module in (("parallel", parallel), ("reference", reference)):
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, not {type(module).__name__}")
    own, expected = dict(_weights(parallel, "")), dict(_weights(reference, ""))
    held = _exchange(set(own), None)
    sharded = _exchange({name for name, value in own.items() if tensors.is_dtensor(value)}, None)
    problems, plain = {}, PlainShards()
    for name in dict.fromkeys([*expected, *own]):
        holders = _holders(own.get(name))
        if any(name in sharded[rank] for rank in holders) and not all(
            name in held[rank] for rank in holders
        ):
            problems[name] = "some ranks have no part of it"  # Gathering it would hang.
        elif name in own or _should_hold(name, own, held):
            mine = (_whole(own[name]),) if name in own else ()
            theirs = (_whole(expected[name]),) if name in expected else ()
            theirs = (plain.cut(name, *mine, *theirs),) if mine and theirs else theirs
            if not (mine and theirs and _is_close(mine[0], theirs[0], rtol, atol)):
                problems[name] = _difference(mine, theirs, "the reference", len(held))
    found = _exchange(problems, None)
    slices = _exchange(plain.held, None)
    for name in expected:
        parts = {rank: each[name] for rank, each in slices.items() if name in each}
        # A rank that has it, but not as a shard, has the whole or has failed already.
        is_split = parts and all(rank in parts for rank in held if name in held[rank])
        if is_split and (problem := left_out(parts.values())):
            found = {rank: {name: problem} | each for rank, each in found.items()}
    for name in dict.fromkeys([*expected, *(name for each in found.values() for name in each)]):
        if ranks := [rank for rank, each in found.items() if name in each]:
            where = (
                "every rank" if len(ranks) == len(found) else f"rank {', '.join(map(str, ranks))}"
            )
            raise AssertionError(f"{name} differs on {where}: {found[ranks[0]][name]}")


def _exchange(value: Any, group: dist.ProcessGroup | None) -> dict[int, Any]:
    """By global rank."""
    if not dist.is_initialized():
        return {0: value}
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), value), group=group)
    return dict(gathered)


def _weights(
    module: torch.nn.Module, prefix: str, ignored: Collection[int] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """All parameters but those with the ignored ids, then their gradients."""
    parameters = [
        (path + name, parameter)
        for path, each in unwrapped_modules(module, prefix)
        for name, parameter in each.named_parameters(recurse=False)
        if id(parameter) not in ignored
    ]
    yield from ((f"parameter {name}", each) for name, each in parameters)
    yield from (
        (f"the gradient of {name}", each.grad) for name, each in parameters if each.grad is not None
    )


def _values_in(obj: object, path: str) -> Iterator[tuple[str, object]]:
    prefix = f"{path}." if path else ""
    if isinstance(obj, torch.nn.Module):
        modules = list(unwrapped_modules(obj, prefix))
        wrappers = [each for _, each in modules if isinstance(each, DistributedDataParallel)]
        ignored = {each for wrapper in wrappers for each in training.ignored_by(wrapper)}
        yield from _weights(obj, prefix, ignored)
        # DDP sends rank 0's buffers round before a forward pass, and each rank then changes them.
        own = {each for wrapper in wrappers for each in wrapper.modules()}
        for name, module in modules:
            if not (module in own and getattr(module, "track_running_stats", False)):
                yield from (
                    (f"buffer {name}{key}", each)
                    for key, each in module.named_buffers(recurse=False)
                    if id(each) not in ignored
                )
    elif isinstance(obj, torch.optim.Optimizer):
        for index, settings in enumerate(obj.param_groups):
            states = [obj.state.get(parameter, {}) for parameter in settings["params"]]
            yield from _values_in({**settings, "state": states}, f"{prefix}param_groups[{index}]")
    elif isinstance(obj, Mapping):
        for key, value in obj.items():
            yield from _values_in(value, f"{path}[{key!r}]")
    elif isinstance(obj, list | tuple):
        for index, value in enumerate(obj):
            yield from _values_in(value, f"{path}[{index}]")
    else:
        yield path, obj


def _summary(value: object) -> _Summary:
    plain = _as_tensor(value)
    if not isinstance(plain, torch.Tensor):
        return _Summary(None, "nan" if isinstance(plain, float) and math.isnan(plain) else plain)
    local = tensors.local_part(plain)
    part = tensors.replica_ranks(plain) if tensors.is_dtensor(plain) else None
    return _Summary(part, (tuple(local.shape), local.dtype, tensors.digest(local)))


def _as_tensor(value: Any) -> object:
    return torch.tensor(value) if type(value).__module__ == "numpy" else value


def _plain(value: object) -> object:
    plain = _as_tensor(value)
    is_tensor = isinstance(plain, torch.Tensor)
    return tensors.local_part(plain).to("cpu", copy=True) if is_tensor else plain


def _odd_pair(summaries: Mapping[int, _Summary | None]) -> tuple[int, int] | None:
    """A rank that differs from most of those that should agree with it, and one of those."""
    parts = {each.part for each in summaries.values() if each} - {()}
    for part in sorted(parts, key=lambda part: part or ()):
        ranks = [rank for rank in summaries if part is None or rank in part]
        sides: dict[int, list[int]] = collections.defaultdict(list)
        for rank in ranks:
            sides[
                next(each for each in ranks if summaries[each] == summaries[rank] or each == rank)
            ].append(rank)
        usual, *odd = sorted(sides.values(), key=len, reverse=True)
        if odd:
            return odd[-1][0], usual[0]
    return None


def _holders(value: Any) -> list[int]:
    return value.device_mesh.mesh.flatten().tolist() if tensors.is_dtensor(value) else []


def _should_hold(name: str, own: Mapping[str, object], held: Mapping[int, set[str]]) -> bool:
    """A stage of a pipeline lacks the parameters that other ranks have, and their gradients."""
    parameter = name.replace("the gradient of", "parameter", 1)
    return parameter in own or not any(parameter in names for names in held.values())


def _whole(value: Any) -> torch.Tensor:
    with torch.no_grad():
        whole = tensors.local_part(value.full_tensor() if tensors.is_dtensor(value) else value)
    return (whole.to_dense() if whole.is_sparse else whole).cpu()


def _is_close(a: torch.Tensor, b: torch.Tensor, rtol: float | None, atol: float | None) -> bool:
    defaults = [_TOLERANCES.get(each.dtype.to_real(), (0.0, 0.0)) for each in (a, b)]
    relative, absolute = map(max, zip(*defaults, strict=True))
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.shape == b.shape and torch.allclose(
        a.to(dtype),
        b.to(dtype),
        relative if rtol is None else rtol,
        absolute if atol is None else atol,
    )


def _difference(mine: tuple[Any, ...], theirs: tuple[Any, ...], other: str, ranks: int) -> str:
    """Each tuple holds the value, or is empty if there is none."""
    if not (mine and theirs):
        return f"{other} has none" if mine else f"there is none, but {other} has one"
    (a,), (b,) = mine, theirs
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return f"it is {a!r}, but {b!r} for {other}"
    if other == "the reference" and shards.split_dim(a.shape, b.shape) is not None:
        return (
            f"it is {list(a.shape)}, and no shard of the reference's {list(b.shape)} has its values"
        )
    if a.shape != b.shape or (a.dtype != b.dtype and other != "the reference"):
        return f"it is {a.dtype} {list(a.shape)}, but {b.dtype} {list(b.shape)} for {other}"
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float64)
    a, b = a.to_dense().to(wide), b.to_dense().to(wide)
    gaps = (a - b).abs().nan_to_num(math.inf).masked_fill(a == b, 0)
    index = [int(each) for each in torch.unravel_index(gaps.argmax(), a.shape)]
    values = f"{a[tuple(index)].item():.6g}, but {b[tuple(index)].item():.6g} for {other}"
    ratio = _ratio(a, b, other, ranks)
    return f"by up to {gaps.max().item():.3g}, at {index}, where it is {values}{ratio}"


def _ratio(a: torch.Tensor, b: torch.Tensor, other: str, ranks: int) -> str:
    if a.is_complex() or b.count_nonzero() < 2 or not a.any():
        return ""
    ratio = float((a * b).sum() / (b * b).sum())
    is_constant = (a - ratio * b).abs().max() <= 1e-3 * a.abs().max()
    if not is_constant or math.isclose(ratio, 1, rel_tol=1e-2):
        return ""
    known = {ranks: ", which is the world size", 1 / ranks: ", which is 1 over the world size"}
    hint = next(
        (text for value, text in known.items() if math.isclose(ratio, value, rel_tol=1e-2)), ""
    )
    return f". All of it is {ratio:.4g} times that of {other}{hint}"
