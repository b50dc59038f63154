"""One loop waits 20 ms a sample, and one 20 ms a step. The arguments: workers, then samples that take far longer."""

import sys
import time

from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(2 if str(index) in sys.argv[2:] else 0.02)  # hot
        return index


if __name__ == "__main__":
    for _ in DataLoader(Slow(), 2, num_workers=int(sys.argv[1])):  # input-bound
        time.sleep(0.004)
    for _ in DataLoader(range(32), num_workers=1, prefetch_factor=32):
        time.sleep(0.02)
