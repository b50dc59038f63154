"""The main job, with nothing but torch: two spawned ranks whose loaders have spawned workers."""

from pathlib import Path

import problem
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler


def main():
    model, store = problem.make_model(), Path("store").absolute().as_uri()

    def train(rank):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        network, steps = torch.nn.parallel.DistributedDataParallel(model), []
        optimizer = torch.optim.SGD(network.parameters(), problem.RATE)
        for rows in problem.awkward_loader(sampler=DistributedSampler(range(problem.ROWS))):
            optimizer.zero_grad()
            problem.loss_of(network, rows).backward()
            optimizer.step()
            steps.append(rows.tolist())
        problem.report(rank, steps, model)
        dist.destroy_process_group()

    torch.multiprocessing.spawn(train, nprocs=2)


if __name__ == "__main__":
    main()
