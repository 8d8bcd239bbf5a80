"""A DDP trainer for torchrun. With --log-every, rank 0 alone makes a call that needs all ranks."""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--log-every", type=int)
parser.add_argument("--save")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(256, 16), torch.randn(256, 1))
sampler = DistributedSampler(data)
model = DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for step, (inputs, targets) in enumerate(DataLoader(data, 16, sampler=sampler)):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if args.log_every and step % args.log_every == 0 and dist.get_rank() == 0:
            dist.reduce(loss.detach(), 0)
            print(f"loss {loss.item():.3f}")

if args.save and dist.get_rank() == 0:
    torch.save(model.module.state_dict(), args.save)
dist.destroy_process_group()
