"""One small problem for every launcher. A rank reports the rows of each of its steps, and its last weights."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

ROWS, BATCH, RATE = 48, 4, 0.1


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def loss_of(model, rows):
    features = torch.stack([rows.sin(), rows.cos(), rows / ROWS], dim=1)
    return nn.functional.mse_loss(model(features).squeeze(1), (rows % 3).float())


def awkward_loader(loader_class=DataLoader, **options):
    """Its workers are spawned and its collate function is local, so plain PyTorch cannot start them."""

    def collate_fn(rows):
        assert get_worker_info() is not None
        return torch.tensor(rows)

    return loader_class(
        range(ROWS), BATCH, num_workers=1, collate_fn=collate_fn, multiprocessing_context="spawn", **options
    )


def report(rank, steps, model):
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    Path(f"rank-{rank}.json").write_text(json.dumps({"steps": steps, "weights": weights}))


def check_reports(folder, epochs=1, rows=ROWS):
    """Each epoch had every row once, and both ranks hold the weights that one process gets from the same steps."""
    reports = [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(2)]
    steps = list(zip(*(report["steps"] for report in reports), strict=True))
    seen = [row for step in steps for batch in step for row in batch]
    assert [sorted(seen[start : start + rows]) for start in range(0, len(seen), rows)] == [list(range(rows))] * epochs

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in steps:
        optimizer.zero_grad()
        torch.stack([loss_of(model, torch.tensor(batch)) for batch in step]).mean().backward()
        optimizer.step()
    for report in reports:
        torch.testing.assert_close(torch.tensor(report["weights"]), nn.utils.parameters_to_vector(model.parameters()))
