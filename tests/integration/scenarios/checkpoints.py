"""Frameworks that save, rotate and load checkpoints, at world size 2. `# here` is to blame."""

import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import disttest
from tests.integration.scenarios.frameworks import Regression


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def trainer_of(world, steps):
    arguments = transformers.TrainingArguments(
        world.tmp_path,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=steps,
        save_steps=1,
        save_total_limit=2,
        eval_strategy="steps",
        eval_steps=1,
        load_best_model_at_end=True,
        report_to=["tensorboard"],
    )
    model = gpt()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (96, 8))]
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16])


def test_legal_trainer(world):
    trainer = trainer_of(world, steps=4)
    trainer.train()
    trainer.save_model(world.tmp_path / "final")
    dist.barrier()
    assert len(list(world.tmp_path.glob("checkpoint-*"))) == 2
    transformers.GPT2LMHeadModel.from_pretrained(world.tmp_path / "final")


def test_legal_lightning(world):
    torch.manual_seed(0)
    data = torch.randn(8, 4)
    for epochs, resumed in ((3, None), (4, "last")):
        saver = ModelCheckpoint(
            world.tmp_path / "saved", monitor="loss", save_top_k=2, save_last=True
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world.size,
            strategy="ddp",
            max_epochs=epochs,
            log_every_n_steps=1,
            default_root_dir=world.tmp_path,
            enable_progress_bar=False,
            callbacks=[saver],
        )
        trainer.fit(Regression(), DataLoader(data, batch_size=2), ckpt_path=resumed)
    assert trainer.global_step == 8


def accelerated(world):
    project = ProjectConfiguration(world.tmp_path, automatic_checkpoint_naming=True, total_limit=2)
    accelerator, model = Accelerator(cpu=True, project_config=project), torch.nn.Linear(4, 1)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))


def test_legal_accelerate(world):
    accelerator, model, optimizer = accelerated(world)
    for _ in range(4):
        accelerator.backward(model(torch.randn(2, 4)).sum())
        optimizer.step()
        accelerator.save_state()
    accelerator.wait_for_everyone()
    accelerator.load_state()


def test_legal_fabric(world):
    fabric = lightning.Fabric(accelerator="cpu", devices=world.size, strategy="ddp")
    fabric.launch()
    state = {"model": fabric.setup(torch.nn.Linear(4, 1)), "step": 3}
    for _ in range(2):
        fabric.save(world.tmp_path / "saved" / "last.ckpt", state)
    fabric.load(world.tmp_path / "saved" / "last.ckpt", state)


def test_legal_tensorboard_and_equal_safetensors(world):
    with SummaryWriter(world.tmp_path / "runs") as writer:
        writer.add_scalar("rank", world.rank)
    metadata = dict.fromkeys("abcdef", "text")
    safetensors.torch.save_file({"w": torch.ones(2)}, world.tmp_path / "w.safetensors", metadata)


def test_loads_what_the_trainer_may_not_have_saved(world):
    trainer = trainer_of(world, steps=1)
    trainer.save_model(world.tmp_path)
    safetensors.torch.load_file(world.tmp_path / "model.safetensors")  # here


def test_each_rank_saves_its_own_safetensors(world):
    path = world.tmp_path / "w.safetensors"
    safetensors.torch.save_file({"w": torch.tensor([world.rank])}, path)  # here


def test_loads_what_accelerate_may_not_have_saved(world):
    accelerator, model, _ = accelerated(world)
    accelerator.save(model.state_dict(), world.tmp_path / "model.pt")
    torch.load(world.tmp_path / "model.pt")  # here


def test_each_rank_exports_its_own_under_lightning(world):
    class Exporting(Regression):
        def on_train_end(self):
            torch.save(self.global_rank, world.tmp_path / "predictions.pt")  # here

    options = {"max_steps": 1, "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=world.size, strategy="ddp", **options)
    trainer.fit(Exporting(), DataLoader(torch.randn(8, 4), batch_size=2))


def test_fabric_shards_a_state_that_differs(world):
    def shard_the_first_layer_only(model, mesh):
        fully_shard(model[0], mesh=mesh["data_parallel"])
        return model

    strategy = ModelParallelStrategy(shard_the_first_layer_only, world.size, 1)
    fabric = lightning.Fabric(accelerator="cpu", devices=world.size, strategy=strategy)
    fabric.launch()
    model = fabric.setup(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)))
    fabric.save(world.tmp_path / "saved", {"model": model})  # here


def test_compiled_code_shares_its_cache_and_gives_no_peak(world, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(world.tmp_path))
    compiled = torch.compile(lambda x: x @ x)
    with disttest.measure() as used:
        compiled(torch.ones(4, 4))
    with pytest.raises(Exception, match="force_eager"):
        assert used.peak_memory
    with torch.compiler.set_stance("force_eager"), disttest.measure() as used:
        compiled(torch.ones(4, 4))
    assert used.peak_memory == 128
