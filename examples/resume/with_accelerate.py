"""disttest run --check-resume examples/resume/with_accelerate.py {tmp_path}"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

folder = Path(sys.argv[1])
accelerator = Accelerator(cpu=True)
set_seed(0)
loader = DataLoader(torch.randn(12, 4), batch_size=2)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


def save(path):
    """save_state writes one file after another, so give the folder its name once all are there."""
    accelerator.save_state(partial := folder / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(path)
    accelerator.wait_for_everyone()


first = 0
if saved := sorted(folder.glob("step-*")):
    accelerator.load_state(saved[-1])
    first = int(saved[-1].name.removeprefix("step-"))

for step, batch in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        save(folder / f"step-{step:08}")

print("weights:", next(model.parameters()).sum().item())
