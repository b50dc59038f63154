"""Rank 1 is killed once, two steps after a checkpoint in the second epoch."""

import os
import signal
from pathlib import Path

import problem
import torch
import torch.distributed as dist

import torchferry

EPOCHS, SAVE_EVERY, FATAL_STEP = 3, 4, 10


def main():
    dist.init_process_group("gloo")
    rank, records = dist.get_rank(), torchferry.LineDataset("part-*.jsonl")
    loader = torchferry.DataLoader(records, problem.BATCH, shuffle=True, num_workers=1, distributed=True)
    model, steps, first_epoch = problem.make_model(), [], 0
    if os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt", weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        steps, first_epoch = saved["steps"][rank], saved["epoch"]
    print(f"rank {rank} starts at step {len(steps)}", flush=True)
    network = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), problem.RATE)
    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            problem.loss_of(network, batch["row"]).backward()
            optimizer.step()
            steps.append(batch["row"].tolist())
            if len(steps) % SAVE_EVERY == 0:
                dist.all_gather_object(all_steps := [None, None], steps)
                if rank == 0:
                    saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                    torch.save(saved | {"epoch": epoch, "steps": all_steps}, "checkpoint.partial")
                    os.replace("checkpoint.partial", "checkpoint.pt")
            if rank == 1 and len(steps) == FATAL_STEP and not os.path.exists("killed"):
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
    problem.report(rank, steps, model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
