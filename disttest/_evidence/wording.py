"""How reports name ranks, groups and calls."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

from disttest._protocol.places import Node
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Chain, Family, Group, Site
from disttest._trace.matching import IssuedCall

_MOST_SHAPES = 3
_MOST_HOSTS = 3
_MOST_LISTED = 8


def numbers(ranks: Iterable[int]) -> str:
    """Such as `0-3, 7`; or, where there are many, `0, 8, ..., 1016 (128 in all)`."""
    ordered, runs = sorted(ranks), []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    if len(runs) <= _MOST_LISTED:
        return ", ".join(runs)
    return f"{', '.join(runs[:3])}, ..., {runs[-1]} ({len(ordered)} in all)"


def listing(values: Sequence[int]) -> str:
    """As Python shows a list, but short."""
    if len(values) <= 2 * _MOST_LISTED:
        return str(list(values))
    return f"[{', '.join(map(str, values[:4]))}, ..., {values[-1]}] ({len(values)} in all)"


def ranks(which: Iterable[int]) -> str:
    which = set(which)
    return f"{'rank' if len(which) == 1 else 'ranks'} {numbers(which)}"


def nodes(which: Iterable[int], known: Sequence[Node]) -> str:
    """Those that the ranks are on, such as `node 1 (gpu-b)`. Empty if there is only one."""
    starts = [node.ranks.start for node in known]
    found = sorted({bisect.bisect_right(starts, rank) - 1 for rank in which}) if known else []
    if not found:
        return ""
    hosts = list(dict.fromkeys(known[at].host for at in found if known[at].host))
    names = ", ".join([*hosts[:_MOST_HOSTS], *["..."] * (len(hosts) > _MOST_HOSTS)])
    return (
        f"{'node' if len(found) == 1 else 'nodes'} {numbers(found)}{f' ({names})' if names else ''}"
    )


def group(which: Group | None) -> str:
    if which is None:
        return "unknown"
    if which.name.startswith(NEW_GROUP_QUEUE):
        return ""
    return "default" if which.is_default else f"#{which.name[:8]} [{numbers(which.members)}]"


def tensors(call: Call) -> str:
    shapes = [str(list(shape)) for shape in call.shapes[:_MOST_SHAPES]]
    if len(call.shapes) > _MOST_SHAPES:
        shapes.append(f"and {len(call.shapes) - _MOST_SHAPES} more")
    if call.sends and call.receives and call.counts is None:
        shapes.append(f"in splits {listing(call.sends.sizes)}, out {listing(call.receives.sizes)}")
    return " ".join([call.dtype, *shapes]) if call.dtype else ""


def operation(call: Call, peer: str | None = None) -> str:
    """Such as `reduce(SUM, root 0)` or `recv(from 1)`."""
    details = []
    if call.reduce_op:
        details.append(call.reduce_op)
    if call.root is not None:
        details.append(f"root {call.root}")
    if call.point_to_point:
        peer = peer or ("any" if call.peer is None else str(call.peer))
        details.append(f"{'to' if call.family == Family.SEND else 'from'} {peer}")
    if call.listed is not None:
        details.append(listing(call.listed))
    details.extend(map(repr, call.keys[:_MOST_SHAPES]))
    if call.tag:
        details.append(f"tag {call.tag}")
    return f"{call.operation}({', '.join(details)})" if details else call.operation


def call(which: Call) -> str:
    """Such as `batched recv(from 1) on #2 [0-1] at train.py:7`."""
    is_plain = which.group is None or which.group.is_default or not group(which.group)
    on = "" if is_plain else f" on {group(which.group)}"
    return f"{'batched ' * which.batched}{operation(which)}{on}{at(which.site)}"


def issued(which: IssuedCall) -> str:
    return f"rank {which.rank}'s {call(which.call)}"


def at(site: Site | None) -> str:
    if site is None:
        return ""
    return f" at {site}, via {site.via}" if site.via else f" at {site}"


def chain(frames: Chain) -> list[str]:
    return [f"  {frame.site} in {frame.function}" for frame in frames]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the columns under the first row, and drops those with nothing below it."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
