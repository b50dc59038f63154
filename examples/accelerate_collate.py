"""Accelerate with a collate function that is local to `main`, on spawned workers. It tells numbers from words.

    torchferry run accelerate launch --multi_gpu --num_processes 2 examples/accelerate_collate.py

`--multi_gpu` is how Accelerate starts several processes without MPI. With no GPU, they train on the CPU.
"""

import random
import string

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader


def make_up_rows(count, rng):
    alphabets = (string.ascii_lowercase, string.digits)
    labels = rng.choices([0, 1], k=count)
    return [("".join(rng.choices(alphabets[label], k=rng.randint(3, 12))), label) for label in labels]


def main():
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    rng = random.Random(0)
    training, held_out = make_up_rows(1024, rng), make_up_rows(256, rng)
    vocabulary = {letter: number for number, letter in enumerate(string.ascii_lowercase + string.digits, start=1)}

    def collate_fn(rows):
        texts = [torch.tensor([vocabulary[letter] for letter in text]) for text, _ in rows]
        return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor([label for _, label in rows])

    torch.manual_seed(0)
    model = nn.EmbeddingBag(len(vocabulary) + 1, 2, padding_idx=0)
    loader = DataLoader(
        training, batch_size=16, shuffle=True, num_workers=2, collate_fn=collate_fn, multiprocessing_context="spawn"
    )
    network, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1), loader)
    for letters, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(network(letters), labels))
        optimizer.step()

    letters, labels = collate_fn(held_out)
    accelerator.print(f"accuracy {(model.cpu()(letters).argmax(1) == labels).float().mean():.1%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
