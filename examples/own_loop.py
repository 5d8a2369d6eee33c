"""REx with a variation term, as the loss of your own loop."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import fastrobust as fr


def main(train_set, epochs=1):
    model = fr.models.mlp()
    optimizer = torch.optim.Adam(model.parameters())
    objective = fr.REx([fr.L2(1), fr.Linf(0.1)], beta=1) + 0.05 * fr.Variation(fr.L2(1))
    for _ in range(epochs):
        for x, y in DataLoader(TensorDataset(*train_set), batch_size=64, shuffle=True):
            optimizer.zero_grad()
            objective(model, x, y).backward()
            optimizer.step()
        print(objective.metrics)
    return model


if __name__ == "__main__":
    main(fr.data.load("mnist"))
