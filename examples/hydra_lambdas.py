"""A model that Hydra builds, and that holds lambdas, goes to its ranks. It learns a checkerboard.

The config's custom resolver goes with it, and the trained weights come back.

    torchferry run examples/hydra_lambdas.py steps=300
"""

import tempfile
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from omegaconf import OmegaConf
from torch import nn


class FourierNetwork(nn.Module):
    def __init__(self, frequencies, width):
        super().__init__()
        self.waves = [lambda x, f=f, wave=wave: wave(f * x) for f in frequencies for wave in (torch.sin, torch.cos)]
        self.head = nn.Sequential(nn.Linear(2 * len(self.waves), width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, points):
        return self.head(torch.cat([wave(points) for wave in self.waves], dim=1))


def checkerboard(count):
    points = torch.rand(count, 2) * 2 * torch.pi
    return points, ((2 * points).sin().prod(1) > 0).long()


def train(rank, model, config, store):
    torch.set_num_threads(1)
    torch.manual_seed(1 + rank)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=config.ranks)
    print(f"rank {rank} trains a network of width {config.model.width}")
    network = nn.parallel.DistributedDataParallel(model)
    optimizer = hydra.utils.instantiate(config.optimizer, network.parameters())
    for _ in range(config.steps):
        points, colours = checkerboard(128)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(points), colours).backward()
        optimizer.step()
    dist.destroy_process_group()


@hydra.main(config_path=".", config_name="hydra_lambdas", version_base="1.3")
def main(config):
    OmegaConf.register_new_resolver("times", lambda a, b: a * b)
    torch.manual_seed(0)
    model = hydra.utils.instantiate(config.model)
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(model, config, Path(folder, "store").as_uri()), nprocs=config.ranks)
    points, colours = checkerboard(1000)
    print(f"accuracy {(model(points).argmax(1) == colours).float().mean():.1%}")


if __name__ == "__main__":
    main()
