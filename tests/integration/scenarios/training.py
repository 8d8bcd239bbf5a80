"""Training behind real frameworks, at world size 2. `# here` is the line to blame."""

import random

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split

from tests.support.frameworks import devices_of, on_cpu

ROWS = torch.linspace(0, 1, 64).view(16, 4)


def train(model, optimizer, loader, backward, steps=True):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(batch.to(next(model.parameters()).device)).square().mean())  # forward
        if steps:
            optimizer.step()  # here


def with_accelerate():
    accelerator, model = Accelerator(cpu=on_cpu()), nn.Linear(4, 1)
    parts = model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(ROWS, 2, shuffle=True)
    return accelerator, *accelerator.prepare(*parts)


def test_legal_accelerate():
    accelerator, model, optimizer, loader = with_accelerate()
    for _ in range(2):
        train(model, optimizer, loader, accelerator.backward)
        for batch in accelerator.prepare(DataLoader(ROWS[:7], 2)):
            accelerator.gather_for_metrics(model(batch).detach())


def test_accelerate_round_ddp():
    accelerator, model, optimizer, loader = with_accelerate()
    train(accelerator.unwrap_model(model), optimizer, loader, accelerator.backward)


def test_accelerate_split_twice():
    accelerator, model, optimizer, _ = with_accelerate()
    for batch in accelerator.prepare(DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))):  # here
        train(model, optimizer, [batch], accelerator.backward)


def test_accelerate_unseeded_split():
    accelerator, model, optimizer, _ = with_accelerate()
    for batch in accelerator.prepare(DataLoader(random_split(ROWS, [12, 4])[0], 2)):  # here
        train(model, optimizer, [batch], accelerator.backward)


def test_legal_accelerate_with_a_seeded_split():
    accelerator, model, optimizer, _ = with_accelerate()
    rows = random_split(ROWS, [12, 4], generator=torch.Generator().manual_seed(0))[0]
    whole = DistributedSampler(rows, num_replicas=1, rank=0)
    for loader in DataLoader(rows, 2, shuffle=True), DataLoader(rows, 2, sampler=whole):
        train(model, optimizer, accelerator.prepare(loader), accelerator.backward)


def test_accelerate_padding():
    accelerator = Accelerator(cpu=on_cpu())
    for batch in accelerator.prepare(DataLoader(ROWS[:7], 2)):  # here
        accelerator.gather(batch)


def with_fabric(world):
    fabric, model = (
        lightning.Fabric(**devices_of(world), strategy="ddp"),
        nn.Linear(4, 1),
    )
    fabric.launch()
    return fabric, *fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))


def test_legal_fabric(world):
    fabric, model, optimizer = with_fabric(world)
    loader = fabric.setup_dataloaders(DataLoader(ROWS, 2, shuffle=True))
    for _ in range(2):
        train(model, optimizer, loader, fabric.backward)


def test_fabric_same_shuffle(world):
    fabric, model, optimizer = with_fabric(world)
    loader = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))
    for _ in range(2):
        for batch in loader:  # here
            train(model, optimizer, [batch], fabric.backward)


def test_fabric_seed_by_rank(world, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that it is restored.
    fabric, model, optimizer = with_fabric(world)
    fabric.seed_everything(1337 + fabric.global_rank)
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, 2, shuffle=True)):  # here
        train(model, optimizer, [batch], fabric.backward)


def test_fabric_one_rank_steps(world):
    fabric, model, optimizer = with_fabric(world)
    train(model, optimizer, torch.randn(2, 2, 4), fabric.backward, fabric.is_global_zero)


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.layer, self.rate = nn.Linear(4, 1), rate

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def fit(world, module, resumes=False, validated=4, **options):
    keeper = ModelCheckpoint(world.tmp_path, monitor="loss", save_top_k=1, save_last=True)
    trainer = lightning.Trainer(
        **devices_of(world),
        strategy="ddp",
        max_epochs=2 + resumes,
        accumulate_grad_batches=2,
        val_check_interval=0.5,
        logger=False,
        callbacks=[keeper],
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loaders = DataLoader(ROWS, 2), DataLoader(ROWS[:validated], 2)
    trainer.fit(module, *loaders, ckpt_path="last" if resumes else None)  # here


def test_legal_lightning(world):
    fit(world, module := Regression())
    fit(world, module, resumes=True)


def test_legal_lightning_cycles_the_shorter_loader(world):
    class OfTwo(Regression):
        def training_step(self, batches, index):
            return super().training_step(torch.cat(batches), index)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(**devices_of(world), strategy="ddp", max_epochs=2, **options)
    trainer.fit(OfTwo(), [DataLoader(ROWS, 1), DataLoader(-ROWS, 2)])


def test_lightning_rate(world):
    fit(world, Regression(0.1 * (1 + world.rank)))


def test_lightning_same_data(world):
    fit(world, Regression(), use_distributed_sampler=False)


def test_lightning_padding(world):
    fit(world, Regression(), validated=3)


class Model(nn.Linear):
    def forward(self, rows, labels):
        scores = super().forward(rows)
        return {"loss": (scores - labels).square().mean(), "scores": scores}


def run_trainer(world, kind):
    arguments = transformers.TrainingArguments(
        world.tmp_path,
        use_cpu=on_cpu(),
        ddp_backend=dist.get_backend(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        optim="sgd",
        learning_rate=0.1,
        report_to=[],
    )
    data = [{"rows": row, "labels": row[:1]} for row in ROWS]
    kind(Model(4, 1), arguments, train_dataset=data[:15], eval_dataset=data[:7]).train()  # here


def test_legal_trainer(world):
    run_trainer(world, transformers.Trainer)


def test_trainer_round_ddp(world):
    class Unwrapping(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = self.model(**inputs)  # here
            return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    run_trainer(world, Unwrapping)


def test_trainer_same_data(world):
    class Unsplit(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 2)

    run_trainer(world, Unsplit)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def fit_on(world, loader):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options |= {"strategy": "ddp", "max_epochs": 1, "use_distributed_sampler": False}
    lightning.Trainer(**devices_of(world), **options).fit(Regression(), loader)  # here


def own_share(world, seed):
    order = random.Random(seed).sample(range(256), 256)[world.rank :: world.size]
    return DataLoader(torch.linspace(0, 1, 1024).view(256, 4), 32, sampler=order)


def streamed(rows, workers):
    return DataLoader(Stream(rows), 2, num_workers=workers, multiprocessing_context="fork")


def test_legal_lightning_with_its_own_shares(world):
    fit_on(world, own_share(world, seed=0))
    fit_on(world, streamed(ROWS[world.rank :: world.size], workers=1))


def test_lightning_own_shares_overlap(world):
    fit_on(world, own_share(world, seed=world.rank))


def test_lightning_workers_repeat(world):
    fit_on(world, streamed(ROWS[world.rank :: world.size], workers=2))
