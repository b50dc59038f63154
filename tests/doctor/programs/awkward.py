"""Prints all that a watcher could disturb, and gives the report names that are markup in every language."""

import gc
import random
import sys
import threading
import weakref

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

MARKUP = "</title></style><img src=x onerror=alert(1)><script>document.title='run'</script>[bold]\x1b[31m\udcff"


class Noisy(Dataset):
    def __init__(self):
        self.rng, self.calls = np.random.default_rng(0), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls += 1
        return torch.tensor([index, self.calls, self.rng.random(), random.random(), np.random.rand(), torch.rand(())])


class CountsByRunning:
    def __iter__(self):
        return iter(random.sample(range(12), 12))

    def __len__(self):
        return len(list(iter(self)))


class Doubled:
    def __getitem__(self, index):
        return torch.as_tensor(index * 2)  # It repeats a list, and doubles an array.


def grow(samples):
    return torch.stack([sample.resize_(64)[:6] for sample in samples])


def peek():
    batches = iter(DataLoader(range(4)))
    next(batches)
    return weakref.ref(batches)


gc.disable()
print("freed at once:", peek()() is None)
Noisy.__qualname__ = MARKUP
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)
for workers in (0, 2):
    loader = DataLoader(Noisy(), 3, sampler=CountsByRunning(), num_workers=workers, collate_fn=grow)
    print([batch.tolist() for batch in loader], threading.active_count())
print([batch.tolist() for batch in DataLoader(Subset(Doubled(), np.arange(4, 12)), sampler=[[0, 1, 2]])])
print(random.random(), np.random.rand(), torch.rand(()), sys.argv[1:], sys.path[1:], getattr(sys, "customized", None))
print("doctor imported:", any(name.startswith("torchferry._doctor") for name in sys.modules), file=sys.stderr)
