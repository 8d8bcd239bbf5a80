"""disttest run --check-resume examples/resume/with_trainer.py {tmp_path}"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

folder = Path(sys.argv[1])


class MarkComplete(transformers.TrainerCallback):
    """The Trainer makes a checkpoint's folder first, so the newest one may be half written."""

    def on_save(self, args, state, control, **kwargs):
        dist.barrier()
        # From the last step's checkpoint, the Trainer would take one step too many.
        if state.is_world_process_zero and state.global_step < state.max_steps:
            (folder / f"checkpoint-{state.global_step}" / "complete").touch()


def last_checkpoint():
    complete = [str(path.parent) for path in folder.glob("checkpoint-*/complete")]
    return max(complete, key=lambda path: int(path.rpartition("-")[2]), default=None)


transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 8))]
arguments = transformers.TrainingArguments(
    folder, use_cpu=True, ddp_backend="gloo", max_steps=3, save_steps=2, disable_tqdm=True
)
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[MarkComplete()])
trainer.train(resume_from_checkpoint=last_checkpoint())
print("weights:", model.lm_head.weight.sum().item())
