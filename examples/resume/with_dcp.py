"""disttest run --resume-world-size 2,4 examples/resume/with_dcp.py {tmp_path}"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
batches = torch.randn(3, 8, 4)
model = fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optim": moments, "scheduler": scheduler.state_dict(), "step": step}


first = 0
# .metadata is renamed into place after all shards are written, so it marks a complete checkpoint.
if saved := [path.parent for path in folder.glob("*/.metadata")]:
    dcp.load(loaded := state(0), checkpoint_id=max(saved))
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"]
    )
    scheduler.load_state_dict(loaded["scheduler"])
    first = loaded["step"]

group, saving = dist.new_group(backend="gloo"), None  # The saves' own, since they overlap training.
for step in range(first, len(batches)):
    batch = batches[step].chunk(dist.get_world_size())[dist.get_rank()]
    model(batch).square().mean().backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if saving:
        saving.result()
    if step + 1 < len(batches):
        path = folder / f"step-{step + 1:08}"  # A new folder each time.
        saving = dcp.async_save(state(step + 1), checkpoint_id=path, process_group=group)

print("weights:", model.weight.full_tensor().sum().item())
dist.destroy_process_group()
