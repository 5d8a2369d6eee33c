"""An objective and an attack inside a LightningModule."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastrobust as fr


class Robust(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.objective = fr.models.mlp(), fr.ATVR(fr.Linf(0.1), lam=0.05)

    def training_step(self, batch):
        loss = self.objective(self.net, *batch)
        self.log_dict(self.objective.metrics)
        return loss

    def test_step(self, batch):  # Lightning's inference mode is no obstacle.
        x, y = batch
        attacked = fr.pgd(self.net, x, y, fr.Linf(0.1))
        for name, images in (("clean", x / 255), ("attacked", attacked)):
            self.log(name, (self.net(images).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(train_set, test_set, epochs=1):
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(module := Robust(), DataLoader(TensorDataset(*train_set), 64, shuffle=True))
    return trainer.test(module, DataLoader(TensorDataset(*test_set), 256))[0]


if __name__ == "__main__":
    main(fr.data.load("mnist"), fr.data.load("mnist", "test"))
