"""Writes programs with a bug that neither hangs nor raises, each with a legal twin."""

import functools
import random
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import silent_files
import silent_training

HEADER = """\
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
"""
SIZE = 3


class Twins(NamedTuple):
    """The bodies of two tests that differ in little but the bug."""

    buggy: str
    legal: str
    finding: str
    """What the first line of the buggy one's failure must hold."""
    marker: str = ""


def _twins(template: str, finding: str, marker: str = "", **slots: tuple[str, str]) -> Twins:
    """Each slot has its text for the buggy program, and then that for the legal one."""
    buggy, legal = (
        textwrap.dedent(template).format(**{name: texts[at] for name, texts in slots.items()})
        for at in (0, 1)
    )
    return Twins(buggy, legal, finding, marker)


# Each gives a call in flight, which writes `x` or reads it.
_WRITERS = (
    "dist.all_reduce(x, async_op=True)",
    "dist.all_gather_into_tensor(x, torch.ones(n), async_op=True)",
    "dist.all_to_all_single(x, torch.ones(3 * n), async_op=True)",
    "dist.reduce_scatter_tensor(x, torch.ones(9 * n), async_op=True)",
    "dist.all_gather(list(x.chunk(3)), torch.ones(n), async_op=True)",
)
_READERS = (
    "dist.all_gather_into_tensor(torch.empty(9 * n), x, async_op=True)",
    "dist.all_to_all_single(torch.empty(3 * n), x, async_op=True)",
    "dist.all_gather([torch.empty(3 * n) for _ in range(3)], x, async_op=True)",
)
_READS = (
    *("{0} * 2", "{0}.sum().item()", "{0}.tolist()", "{0}.numpy()", "repr({0})", "{0}.clone()"),
    *("torch.cat([{0}, {0}])", "{0}[1:].double()", "torch.zeros(3 * n).copy_({0})"),
)
_WRITES = (
    *("{0}.zero_()", "{0}[0] = 5", "{0}.data.mul_(2)", "{0}.view(3, n).t().add_(1)"),
    *("torch.neg(torch.ones(3 * n), out={0})", "torch._foreach_mul_([{0}], 2.0)"),
)
_METADATA = ("x.shape", "torch.empty_like(x)", "x.view(3, n).t()", "x.new_zeros(2)", "x.detach()")
_WAITS = ("work.wait()", "work.get_future().wait()", "work.get_future().then(lambda _: 0).wait()")


def _race(draw: random.Random, call: str, use: str, harmless: list[str]) -> Twins:
    # gloo has no future for a reduce_scatter.
    wait = "work.wait()" if "reduce_scatter" in call else draw.choice(_WAITS)
    rank = draw.choice(["True", *(f"world.rank == {rank}" for rank in range(SIZE))])
    template = f"""
        n = {draw.randint(2, 40)}
        x, rest = torch.ones(6 * n).chunk(2)
        work = {call}
        if {rank}:
            {{during}}
        {wait}
        {use.format("x")}
    """
    legal = draw.choice([*harmless, use.format("rest"), draw.choice(_METADATA)])
    return _twins(template, "BufferRace", during=(use.format("x"), legal))


def output_used(draw: random.Random) -> Twins:
    return _race(draw, draw.choice(_WRITERS), draw.choice(_READS + _WRITES), [])


def input_written(draw: random.Random) -> Twins:
    return _race(
        draw, draw.choice(_READERS), draw.choice(_WRITES), [draw.choice(_READS).format("x")]
    )


def transfer_buffer_shared(draw: random.Random) -> Twins:
    template = f"""
        x = torch.ones(2, {draw.randint(1, 40)})
        sending = dist.isend(x[0], (world.rank + 1) % 3)
        receiving = dist.irecv(x[{{row}}], (world.rank - 1) % 3)
        sending.wait()
        receiving.wait()
    """
    return _twins(template, "BufferRace", row=("0", "1"))


def calls_overlap(draw: random.Random) -> Twins:
    cut = draw.randint(2, 30)
    template = f"""
        x = torch.ones(32)
        work = dist.all_reduce(x[:{cut}], async_op=True)
        dist.{draw.choice(["all_reduce(x[{start}:])", "reduce(x[{start}:], 0)"])}
        work.wait()
    """
    return _twins(template, "BufferRace", start=(str(cut - 1), str(cut)))


_IN_PLACE = ("all_reduce(x)", "broadcast(x, 1)", "reduce(x, 2)")


def gaps(draw: random.Random) -> Twins:
    view = draw.choice(["[:, 0]", "[:, :2]", "[::2]", "[1:, 1:]"])
    template = f"""
        x = torch.randn({draw.randint(4, 9)}, {draw.randint(3, 9)}){view}
        {{call}}
    """
    call = draw.choice(_IN_PLACE)
    legal = draw.choice(
        [
            "dist.all_gather([torch.empty(x.shape) for _ in range(3)], x)",
            f"x = x.contiguous(); dist.{call}",
        ]
    )
    return _twins(template, "the layout", call=(f"dist.{call}", legal))


def one_rank_transposed(draw: random.Random) -> Twins:
    call = draw.choice([*_IN_PLACE, "reduce_scatter_tensor(torch.empty(2, 4), x)"])
    template = f"""
        x = torch.randn(4, 6).t() if {{who}} else torch.randn(6, 4)
        dist.{call}
    """
    return _twins(template, "the layout", who=(f"world.rank == {draw.randrange(SIZE)}", "True"))


def splits(draw: random.Random) -> Twins:
    table = [[draw.randint(1, 5) for _ in range(SIZE)] for _ in range(SIZE)]
    template = f"""
        table = {table}
        sent, expected = table[world.rank], [row[world.rank] for row in table]
        if world.rank == {(rank := draw.randrange(SIZE))}:
            expected[{(rank + draw.randint(1, 2)) % SIZE}] += {{extra}}
        dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(sum(sent)), expected, sent)
    """
    return _twins(template, "mismatched all_to_all", extra=(str(draw.randint(1, 3)), "0"))


def set_order(draw: random.Random) -> Twins:
    names = [f"metric_{draw.getrandbits(24):x}" for _ in range(draw.randint(5, 9))]
    template = f"""
        names = {names}
        metrics = {{{{name: torch.tensor(10.0**at) for at, name in enumerate(names)}}}}
        for name in {{order}}(metrics):
            dist.all_reduce(metrics[name], dist.ReduceOp.MAX)
        assert [round(each.log10().item()) for each in metrics.values()] == list(range(len(names)))
    """
    return _twins(template, "AssertionError", order=("set", "sorted"))


def replicas(draw: random.Random) -> Twins:
    optimizer = draw.choice(["SGD", "Adam", "AdamW", "RMSprop"])
    slots = dict.fromkeys(("forward", "before_step", "rate"), ("", ""))
    slots |= draw.choice(
        [
            {"forward": (".module", "")},
            {"rate": (" * (1 + world.rank)", " * world.size")},
            {"before_step": ("net[0].weight.grad += loss.item()", "net[0].weight.grad += 1")},
            {
                "before_step": (
                    "net[0].bias.data += world.rank",
                    "net[1].running_mean += world.rank",
                )
            },
        ]
    )
    template = f"""
        n = {draw.randint(2, 9)}
        net = nn.Sequential(nn.Linear(4, n), nn.BatchNorm1d(n), nn.Linear(n, 1))
        model = DistributedDataParallel(net)
        optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.1{{rate}})
        for _ in range({draw.randint(1, 3)}):
            optimizer.zero_grad()
            loss = model{{forward}}(torch.randn(5, 4) ** (1 + world.rank)).square().mean()
            loss.backward()
            {{before_step}}
            optimizer.step()
    """
    return _twins(template, "ReplicaMismatch", **slots)


def accumulation(draw: random.Random) -> Twins:
    template = f"""
        model = DistributedDataParallel(nn.Linear(4, {draw.randint(1, 9)}))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range({draw.randint(1, 3)}):
            with model.no_sync():
                model(torch.randn(5, 4) + world.rank).sum().backward()
        {{last}}
        optimizer.step()
    """
    return _twins(
        template, "ReplicaMismatch", last=("", "model(torch.ones(1, 4)).sum().backward()")
    )


def replicated_dtensor(draw: random.Random) -> Twins:
    template = f"""
        mesh = init_device_mesh("cpu", (3,))
        values = torch.randn({draw.randint(1, 9)})
        weight = nn.Parameter(distribute_tensor(values, mesh, [Replicate()]))
        (weight.to_local() * (1 + world.rank)).sum().backward()
        {{reduce}}
        torch.optim.SGD([weight], lr=0.1).step()
    """
    return _twins(
        template, "ReplicaMismatch", reduce=("", "dist.all_reduce(weight.grad.to_local())")
    )


def opposite_orders(draw: random.Random) -> Twins:
    call = draw.choice(["all_reduce({})", "broadcast({}, 0)", "reduce({}, 1)"])
    template = f"""
        loss, count = torch.ones({(n := draw.randint(1, 9))}), torch.ones({n})
        def share_loss():
            dist.{call.format("loss")}
        def share_count():
            dist.{call.format("count")}
        if world.rank == {draw.randrange(SIZE)}:
            {{first}}()
            {{second}}()
        else:
            share_loss()
            share_count()
    """
    order = {"first": ("share_count", "share_loss"), "second": ("share_loss", "share_count")}
    return _twins(template, "wrong partners", "", **order)


def experts(draw: random.Random) -> Twins:
    template = f"""
        experts = [fully_shard(nn.Linear(6, 6)) for _ in range({draw.randint(3, 4)})]
        experts[{{choice}}](torch.randn(2, 6)).sum().backward()
    """
    choice = draw.choice(["world.rank", "world.rank // 2", "2 - world.rank % 2"])
    return _twins(template, "wrong partners", choice=(choice, str(draw.randrange(SIZE))))


def missing_barrier(draw: random.Random) -> Twins:
    template = f"""
        {draw.choice(["pass", "dist.barrier()", "dist.all_reduce(torch.ones(1))"])}
        if world.rank == 0:
            torch.save(torch.ones(1), world.tmp_path / "weights.pt")
        else:
            time.sleep({draw.uniform(0.005, 0.03):.3f})
        {{barrier}}
        torch.load(world.tmp_path / "weights.pt")
    """
    return _twins(template, "FileRace", barrier=("", "dist.barrier()"))


def unshared_seed(draw: random.Random) -> Twins:
    template = f"""
        order = torch.randperm({(n := draw.randint(12, 99))}, generator={{generator}})
        parts = [None] * 3
        dist.all_gather_object(parts, order[world.rank :: 3].tolist())
        assert sorted(sum(parts, [])) == list(range({n}))
    """
    generator = ("None", "torch.Generator().manual_seed(7)")
    return _twins(template, "AssertionError", generator=generator)


def _of_template(
    kind: Callable[[random.Random], silent_training.Template],
) -> Callable[[random.Random], Twins]:
    @functools.wraps(kind)
    def twins(draw: random.Random) -> Twins:
        program, finding, slots = kind(draw)
        return _twins(program, finding, **slots)

    return twins


KINDS: tuple[Callable[[random.Random], Twins], ...] = (
    *(output_used, input_written, transfer_buffer_shared, calls_overlap, gaps, one_rank_transposed),
    *(splits, set_order, replicas, accumulation, replicated_dtensor, opposite_orders, experts),
    *(missing_barrier, unshared_seed),
    *map(_of_template, (*silent_files.KINDS, *silent_training.KINDS)),
)


def write(count: int, seed: int) -> tuple[str, dict[str, str]]:
    """A test file, and the finding that is due for each of its tests; empty for a legal one."""
    draw, parts, findings = random.Random(seed), [HEADER], {}
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        twins = kind(draw)
        for side, body, finding in (
            ("buggy", twins.buggy, twins.finding),
            ("legal", twins.legal, ""),
        ):
            findings[name := f"test_{kind.__name__}_{number}_{side}"] = finding
            marker = f"@pytest.mark.distributed(world_size={SIZE}, {twins.marker})"
            parts.append(f"{marker}\ndef {name}(world):{textwrap.indent(body, '    ')}")
    return "\n\n".join(parts), findings
