"""Lightning's Trainer with DDP."""

import os

import lightning
import torch
from harness import FEATURES, OUT, RANK, end_step, strike
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from regression import make_dataset, make_model
from reporting import CHECKPOINTS, EPOCHS, STEPS, STEPS_AN_EPOCH, WORLD_SIZE, finish
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

BATCH = 4


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()
        self.noise = 0.5  # Changes with every step, and is in no checkpoint.
        self.history = []

    def training_step(self, batch, index):
        strike(self.global_step, "forward")
        inputs, targets = batch
        loss = mse_loss(self.model(inputs + self.noise * torch.randn_like(inputs)), targets)
        self.noise *= 0.9
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        end_step(self.global_step - 1, outputs["loss"])

    def validation_step(self, batch, index):
        inputs, targets = batch
        self.log("val_loss", mse_loss(self.model(inputs), targets), sync_dist=True)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.history.append([metrics["train_loss_epoch"].item(), metrics["val_loss"].item()])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def trackers():
    return [TensorBoardLogger(OUT), WandbLogger(), MLFlowLogger(tracking_uri="file:mlruns")]


def main():
    lightning.seed_everything(0)
    module = Regressor()
    best = ModelCheckpoint(CHECKPOINTS, monitor="val_loss", save_top_k=1, save_last=True)
    nodes = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ["SLURM_NNODES"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=nodes,
        devices=WORLD_SIZE // nodes,
        max_epochs=EPOCHS,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        logger=trackers() if "trackers" in FEATURES else CSVLogger(OUT),
        callbacks=[best],
    )
    torch.manual_seed(RANK)
    loader = DataLoader(make_dataset(STEPS_AN_EPOCH * BATCH * WORLD_SIZE), BATCH, shuffle=True)
    trainer.fit(module, loader, DataLoader(make_dataset(16, seed=1), BATCH))
    finish(module, noise=module.noise, history=module.history, best=best.best_model_score.item())


if __name__ == "__main__":
    main()
