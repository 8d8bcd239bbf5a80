"""disttest run --check-resume examples/resume/with_lightning.py {tmp_path}"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 4))

    def on_train_batch_start(self, batch, index):
        # Lightning saves no random generator, so let the dropout follow from the step.
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)

    def training_step(self, batch, index):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


class RenamingIO(TorchCheckpointIO):
    """Lightning moves a file in from TMPDIR, which is a slow copy if that is another disk."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, partial := f"{path}.partial")
        os.replace(partial, path)


lightning.seed_everything(0)
loader = DataLoader(torch.randn(8, 4), batch_size=2)
# It saves at the end of an epoch, since a DataLoader cannot go on from the middle of one.
saver = ModelCheckpoint(sys.argv[1], save_last=True, enable_version_counter=False)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_epochs=2,
    logger=False,
    enable_progress_bar=False,
    callbacks=[saver],
    plugins=[RenamingIO()],
)
trainer.fit(model := Model(), loader, ckpt_path="last")
print("weights:", model.layers[1].weight.sum().item())
