"""Training code on real frameworks, at world size 2. `# here` is the line to blame."""

import lightning
import torch
import torchmetrics
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        loss = self.layer(batch).sum()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(world, module):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world.size,
        strategy="ddp",
        max_epochs=2,
        log_every_n_steps=1,
        default_root_dir=world.tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(torch.randn(8, 4), batch_size=2))


def test_legal_lightning(world):
    fit(world, Regression())


def test_legal_accelerate_and_torchmetrics(world):
    accelerator = Accelerator(cpu=True)
    with accelerator.main_process_first():
        model = torch.nn.Linear(4, 1)
    model = accelerator.prepare(model)
    accelerator.backward(model(torch.ones(2, 4)).sum())
    metric = torchmetrics.MeanMetric()
    metric.update(accelerator.gather(torch.tensor([float(world.rank)])))
    assert metric.compute() == 0.5


def test_legal_transformers(world):
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    arguments = transformers.TrainingArguments(
        world.tmp_path, use_cpu=True, ddp_backend="gloo", max_steps=2, save_steps=1, report_to=[]
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 8))]
    assert transformers.Trainer(model, arguments, train_dataset=data).train().global_step == 2


def test_gathers_on_the_main_process_only():
    accelerator = Accelerator(cpu=True)
    if accelerator.is_main_process:
        accelerator.gather_for_metrics(torch.ones(2))  # here
    accelerator.wait_for_everyone()


def test_computes_on_one_rank_beside_tensorboard(world, tmp_path):
    writer, metric = SummaryWriter(tmp_path), torchmetrics.MeanMetric()
    metric.update(1.0)
    writer.add_scalar("updates", 1)
    if world.rank == 0:
        writer.add_scalar("mean", metric.compute())  # here


def test_saves_on_one_rank(world):
    class Saving(Regression):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint(world.tmp_path / "own.ckpt")  # here

    fit(world, Saving())
