"""Code that must know its node: hybrid sharding, and a download that each node makes once."""

import copy

import pytest
import torch.distributed as dist
from model import make_batch, make_model, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import disttest

pytestmark = pytest.mark.distributed(nodes=2, world_size=4)


def test_hsdp_shards_within_a_node_and_replicates_across_nodes(world):
    shape, names = (world.nodes, world.local_size), ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    assert mesh.get_coordinate()[0] == world.node
    reference = make_model().to(world.device)
    model = fully_shard(copy.deepcopy(reference), mesh=mesh)
    batch = [tensor.to(world.device) for tensor in make_batch(4 * world.size)]
    train(model, *(tensor.chunk(world.size)[world.rank] for tensor in batch))
    train(reference, *batch)
    disttest.assert_matches_reference(model, reference)
    disttest.assert_replicas_equal(model)


def fetch_vocabulary(cache, local_rank):
    """With the global rank in place of the local one, the second node would find no file."""
    path = cache / "vocabulary.txt"
    if local_rank == 0:
        with path.open("x") as file:  # A second download on this node would fail here.
            file.write("a b c")
    dist.barrier()
    return path.read_text().split()


def test_each_node_downloads_once(world):
    assert fetch_vocabulary(world.node_tmp_path, world.local_rank) == ["a", "b", "c"]
