"""What NCCL refuses. Each test passes on nccl_sim and on real NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

pytestmark = pytest.mark.distributed(world_size=2)
CALLS = {
    "any_source": (lambda x: dist.recv(x), "recvAnysource"),
    "monitored_barrier": (lambda x: dist.monitored_barrier(), "(?i)gloo"),
    "band": (lambda x: dist.all_reduce(x.int(), ReduceOp.BAND), "BAND"),
    "bor": (lambda x: dist.reduce(x.int(), 0, ReduceOp.BOR), "BOR"),
    "int16": (lambda x: dist.broadcast(x.short(), 0), "data type"),
    "bool_average": (lambda x: dist.all_reduce(x.bool(), ReduceOp.AVG), "boolean"),
    "int_premul": (lambda x: dist.all_reduce(x.int(), dist._make_nccl_premul_sum(2.0)), "PreMul"),
    "fnuz_sum": (lambda x: dist.all_reduce(x.to(torch.float8_e4m3fnuz)), "Float8"),
    "sparse": (lambda x: dist.all_reduce(x.to_sparse()), "(?i)sparse"),
    "transposed": (lambda x: dist.all_reduce(x.T), "contiguous"),
    "gaps": (lambda x: dist.broadcast(x[:, 0], 0), "contiguous"),
    "gathered_gaps": (lambda x: dist.all_gather([x[0].clone(), x[1].clone()], x[:, 0]), "contig"),
    "sent_gaps": (lambda x: dist.isend(x[:, 0], 1 - dist.get_rank()), "dense|contiguous"),
}


@pytest.mark.parametrize("name", CALLS)
def test_refused(world, name):
    call, words = CALLS[name]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        call(torch.ones(4, 4, device=world.device))
