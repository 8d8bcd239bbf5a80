"""Real frameworks, with the same whole batch at each size. `# here` is the line to blame."""

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import disttest
from tests.support.frameworks import devices_of, on_cpu

pytestmark = pytest.mark.distributed(same_as_one_rank=True)
BATCH = 8


def rows():
    torch.manual_seed(0)
    return torch.randn(3 * BATCH, 4)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def test_accelerate(world):
    accelerator, loader, model = (
        Accelerator(cpu=on_cpu()),
        DataLoader(rows(), BATCH // world.size),
        network(),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    # A prepared scheduler takes a step for each rank.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 0.5 ** (step / world.size)
    )
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for batch in loader:
        accelerator.backward(loss := model(batch).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        disttest.track(loss=accelerator.gather(loss.detach()).mean())


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def training_step(self, batch, index):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def test_lightning(world):
    loader = DataLoader(rows(), BATCH // world.size)
    trainer = lightning.Trainer(
        **devices_of(world),
        strategy="ddp",  # Else one device would get no DistributedSampler, and so another order.
        max_epochs=2,
        precision="bf16-mixed",
        gradient_clip_val=0.5,
        default_root_dir=world.tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), loader)


@pytest.mark.parametrize("bug", ["legal", "per_rank"])
def test_trainer(world, bug):
    torch.manual_seed(0)
    tokens = torch.randint(32, (3 * BATCH, 8))
    labels = tokens.masked_fill(torch.arange(8) > torch.randint(1, 8, (len(tokens), 1)), -100)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    arguments = transformers.TrainingArguments(
        world.tmp_path,
        use_cpu=on_cpu(),
        ddp_backend=dist.get_backend(),
        per_device_train_batch_size=BATCH // 2 // world.size,
        gradient_accumulation_steps=2,
        average_tokens_across_devices=bug != "per_rank",
        num_train_epochs=1,
        learning_rate=1e-3,
        save_strategy="no",
        report_to=[],
    )
    data = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, arguments, train_dataset=data).train()  # here
