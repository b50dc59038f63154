"""The first epoch has a stock loader, and the second one of ours that Fabric gives its own sampler."""

import problem
import torch
from lightning import Fabric

import torchferry


def train(fabric, loaders):
    model, steps = problem.make_model(), []
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), problem.RATE))
    for loader in fabric.setup_dataloaders(*loaders):
        for rows in loader:
            optimizer.zero_grad()
            fabric.backward(problem.loss_of(model, rows))
            optimizer.step()
            steps.append(rows.tolist())
    problem.report(fabric.global_rank, steps, model)


if __name__ == "__main__":
    ours = problem.awkward_loader(torchferry.DataLoader, shuffle=True, distributed=True)
    Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(train, [problem.awkward_loader(), ours])
