"""Shuffle a JSON Lines corpus that is never loaded into memory, over two ranks, each record once an epoch.

Memory holds an index of the lines and the batches in flight. With no argument, a small corpus is made up.

    python examples/large_corpus.py ['corpus/*.jsonl']    # Records such as {"text": "...", "label": 0}
"""

import json
import random
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from torch import nn

import torchferry

BUCKETS = 2**14


def make_up_corpus(folder):
    rng = random.Random(0)
    verdicts = (["dull", "slow", "broken"], ["sharp", "quick", "sturdy"])
    for part in range(4):
        with Path(folder, f"part-{part}.jsonl").open("w") as file:
            for _ in range(5000):
                label = rng.randrange(2)
                words = [*rng.choices(["the", "lens", "was", "rather", "today"], k=4), rng.choice(verdicts[label])]
                print(json.dumps({"text": " ".join(words), "label": label}), file=file)
    return str(Path(folder, "*.jsonl"))


def hash_words(records):
    texts = [torch.tensor([zlib.crc32(word.encode()) % BUCKETS for word in r["text"].split()]) for r in records]
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor([record["label"] for record in records])


def train(rank, model, records):
    torch.set_num_threads(1)
    network = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    loader = torchferry.DataLoader(
        records, batch_size=128, shuffle=True, num_workers=2, collate_fn=hash_words, distributed=True
    )
    seen = 0
    for words, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(words), labels).backward()
        optimizer.step()
        seen += len(labels)
    return seen


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        corpus = torchferry.LineDataset(sys.argv[1:] or make_up_corpus(folder))
        held_out, training = corpus[:500], corpus[500:]  # Views: nothing is read.
        model = nn.EmbeddingBag(BUCKETS, 2, padding_idx=0)
        seen = torchferry.spawn(train, args=(model, training), nprocs=2, backend="gloo")
        words, labels = hash_words(list(held_out))
    print(f"the ranks trained on {' + '.join(map(str, seen))} of {len(training)} records")
    print(f"accuracy {(model(words).argmax(1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
