"""Each way of distributing the training must give what one process gives."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from model import make_batch, make_model, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


@pytest.fixture
def mesh(world):
    return init_device_mesh(world.device.type, (world.size,))


@pytest.fixture
def batch(world):
    return [tensor.to(world.device) for tensor in make_batch(4 * world.size)]


@pytest.fixture
def own_rows(world, batch):
    return [tensor.chunk(world.size)[world.rank] for tensor in batch]


@pytest.fixture
def trained_alone(world, batch):
    model = make_model().to(world.device)
    train(model, *batch)
    return model.state_dict()


def whole(model):
    return {name: shard.full_tensor() for name, shard in model.state_dict().items()}


def test_ddp(world, own_rows, trained_alone):
    model = DistributedDataParallel(make_model().to(world.device))
    train(model, *own_rows)
    torch.testing.assert_close(model.module.state_dict(), trained_alone)


def test_fsdp2(mesh, own_rows, trained_alone):
    model = fully_shard(make_model(), mesh=mesh)
    train(model, *own_rows)
    torch.testing.assert_close(whole(model), trained_alone)


def test_dtensor(world, mesh, batch):
    inputs, weight = batch[0], make_model()[0].weight.detach().to(world.device)
    sharded = distribute_tensor(weight, mesh, [Shard(0)])
    product = distribute_tensor(inputs, mesh, [Replicate()]) @ sharded.T
    assert product.placements == (Shard(1),)
    torch.testing.assert_close(product.full_tensor(), inputs @ weight.T)


@pytest.mark.distributed(phases=[4, 2])
def test_checkpoint_is_resharded(world, mesh):
    if world.phase == 0:
        saved = fully_shard(make_model(seed=0), mesh=mesh)
        checkpoint.save(saved.state_dict(), checkpoint_id=world.tmp_path)
    else:
        loaded = fully_shard(make_model(seed=1), mesh=mesh)
        checkpoint.load(loaded.state_dict(), checkpoint_id=world.tmp_path)
        torch.testing.assert_close(whole(loaded), make_model(seed=0).to(world.device).state_dict())
