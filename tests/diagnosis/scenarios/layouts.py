"""Each operation with each layout. A test raises if, and only if, the backend's result is wrong."""

import pytest
import torch
import torch.distributed as dist

SHAPE = (2, 2, 2, 2)


def laid_out(values, layout):
    """In a storage with room to spare, since gloo may run past the end of a view."""
    room = torch.full((4, *values.shape), -1.0)
    views = {
        "plain": room[0],
        "gaps": room.flatten()[: 2 * values.numel() : 2].view(values.shape),
        "permuted": room[0].view(values.transpose(1, 3).shape).transpose(1, 3),
        "channels_last": room[0].view(values.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2),
    }
    return views[layout].copy_(values)


def value(rank, part=0):
    return torch.arange(16.0).view(SHAPE) ** 2 * (rank + 1) + 1000 * part


def both(part=0):
    return value(0, part) + value(1, part)


def all_reduce(rank, given, taken):
    dist.all_reduce(x := given(value(rank)))
    return x, both()


def broadcast(rank, given, taken):
    dist.broadcast(x := given(value(rank)), 0)
    return x, value(0)


def reduce(rank, given, taken):
    dist.reduce(x := given(value(rank)), 0)
    return x, both() if rank == 0 else x


def scatter(rank, given, taken):
    parts = [given(value(0, part)) for part in range(2)] if rank == 0 else None
    dist.scatter(x := taken(torch.zeros(SHAPE)), parts, 0)
    return x, value(0, rank)


def gather(rank, given, taken):
    parts = [taken(torch.zeros(SHAPE)) for _ in range(2)]
    dist.gather(given(value(rank)), parts if rank == 0 else None, 0)
    return parts[1], value(1) if rank == 0 else parts[1]


def all_gather(rank, given, taken):
    dist.all_gather(parts := [taken(torch.zeros(SHAPE)) for _ in range(2)], given(value(rank)))
    return torch.cat(parts), torch.cat([value(0), value(1)])


def all_gather_into_tensor(rank, given, taken):
    dist.all_gather_into_tensor(x := taken(torch.zeros(4, 2, 2, 2)), given(value(rank)))
    return x, torch.cat([value(0), value(1)])


def reduce_scatter(rank, given, taken):
    parts = [given(value(rank, part)) for part in range(2)]
    dist.reduce_scatter(x := taken(torch.zeros(SHAPE)), parts)
    return x, both(rank)


def reduce_scatter_tensor(rank, given, taken):
    whole = given(torch.cat([value(rank, 0), value(rank, 1)]))
    dist.reduce_scatter_tensor(x := taken(torch.zeros(SHAPE)), whole)
    return x, both(rank)


def all_to_all_single(rank, given, taken):
    whole = given(torch.cat([value(rank, 0), value(rank, 1)]))
    dist.all_to_all_single(x := taken(torch.zeros(4, 2, 2, 2)), whole)
    return x, torch.cat([value(0, rank), value(1, rank)])


def send(rank, given, taken):
    x = given(value(rank))
    (dist.recv if rank else dist.send)(x, 1 - rank)
    return x, value(0)


OPERATIONS = [
    *(all_reduce, broadcast, reduce, scatter, gather, all_gather, all_gather_into_tensor),
    *(reduce_scatter, reduce_scatter_tensor, all_to_all_single, send),
]
# The ranks whose inputs have the layout, and those whose outputs do.
WHERE = {
    "all": ({0, 1}, {0, 1}),
    "one_rank": ({1}, {1}),
    "inputs": ({0, 1}, ()),
    "outputs": ((), {0, 1}),
}


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("layout", ["gaps", "permuted", "channels_last"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_layout(world, operation, layout, where):
    def maker(ranks):
        return lambda values: laid_out(values, layout if world.rank in ranks else "plain")

    result, expected = operation(world.rank, *map(maker, WHERE[where]))
    if not torch.equal(result, expected):
        (world.tmp_path / "wrong").touch()
    dist.barrier()
    assert not (world.tmp_path / "wrong").exists(), "the data is wrong"
