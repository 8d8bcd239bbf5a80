"""A test that reports which ranks are held back."""

import torch.distributed as dist

from disttest._observer import skew


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_pauses(record_property, monkeypatch):
    monkeypatch.setattr(skew, "sleep", (pauses := []).append)
    for line in range(30):
        exec(compile("\n" * line + "dist.barrier()", __file__, "exec"))
    totals = from_all(sum(pauses))
    assert max(totals) <= 0.4  # The pause at the start had the rest.
    record_property("held_back", [rank for rank, total in enumerate(totals) if total])
