"""Two DDP ranks that never finish. The argument says what goes wrong, if anything."""

import itertools
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import torchferry


def train(rank, trouble):
    model, data = DistributedDataParallel(torch.nn.Linear(1, 1)), torch.arange(40.0).view(-1, 1)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)  # same-order-every-epoch
    steps = 0
    try:
        for epoch in itertools.count():
            for batch in loader:
                model(batch).sum().backward()
                steps += 1
            if epoch == 1 and rank == 1 and trouble == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if epoch == 1 and rank == 1 and trouble == "hangs":
                print("hanging", flush=True)
                time.sleep(200)
    finally:
        os.write(1, f"rank {rank} took {steps} steps\n".encode())


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(dist.get_rank(), None)
    else:
        if sys.argv[1] == "hangs":  # Before the ranks are forked, so that no process can meet Ctrl-C too early.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        torchferry.spawn(train, (sys.argv[1],), 2, backend="gloo", start_method=sys.argv[2])
    print("went on with half a result")
