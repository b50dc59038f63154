"""The paths that macOS and Windows take, run behind TORCHFERRY_PORTABLE. Each child costs an import of torch."""

import sys
import tempfile

import pytest
from support import RUN, succeed, write_script

SWITCHES = ["1", "macos"]

JOB = """
    import multiprocessing, os, sys, tempfile
    import psutil, torch, torchferry
    from torch.nn.parallel import DistributedDataParallel

    def rank(rank, model, counts, queue, lock, text, log):
        if rank == 0:
            queue.get().add_(1)
        counts[rank] += 1
        with lock:
            print(text.readline().strip(), file=log, flush=True)
        wrapped = DistributedDataParallel(model)
        wrapped(torch.ones(1)).backward()
        model.weight.data -= model.weight.grad
        return psutil.Process().ppid(), torch.full((100_000,), rank)

    def check_ranks():
        context = multiprocessing.get_context("spawn")
        model, counts, queued = torch.nn.Linear(1, 1), torch.zeros(2), torch.zeros(1)
        torch.nn.init.zeros_(model.weight)
        queue = context.SimpleQueue()
        queue.put(queued)
        with open("text") as text, open("log", "w") as log:
            text.readline()
            results = torchferry.spawn(rank, (model, counts, queue, context.Lock(), text, log), 2, backend="gloo")
        assert [(parent, int(value.sum())) for parent, value in results] == [(os.getpid(), 0), (os.getpid(), 100_000)]
        assert (model.weight.item(), counts.tolist(), queued.item()) == (-1, [1, 1], 1)
        assert open("log").read() == "second\\n" * 2

    def check_loader():
        images = torch.rand(8, 200_000)
        samples = torchferry.PackedDataset({"image": image, "label": label} for label, image in enumerate(images))
        scaled = lambda rows: torchferry.collate(rows) | {"scale": images[0, 0]}
        loader = torchferry.DataLoader(samples, 2, collate_fn=scaled, num_workers=1, multiprocessing_context="spawn")
        batches = list(loader)
        assert torch.equal(torch.cat([batch["image"] for batch in batches]), images)
        assert torch.cat([batch["label"] for batch in batches]).tolist() == list(range(8))
        assert all(batch["scale"] == images[0, 0] for batch in batches)

    if __name__ == "__main__":
        check_ranks()
        check_loader()
        process = multiprocessing.get_context("spawn").Process(target=lambda: sys.exit(7))
        process.start()
        process.join()
        assert process.exitcode == 7
        assert not [name for name in os.listdir(tempfile.gettempdir()) if name.startswith("torchferry")]
"""


@pytest.mark.parametrize("switch", SWITCHES)
def test_ranks_workers_and_processes_start_by_a_true_spawn(tmp_path, switch):
    (tmp_path / "text").write_text("first\nsecond\n")
    with tempfile.TemporaryDirectory() as temporary:  # tmp_path can be too long for a socket's address.
        environment = {"TORCHFERRY_PORTABLE": switch, "TMPDIR": temporary}
        succeed([*RUN, write_script(tmp_path, JOB)], cwd=tmp_path, env=environment)


FAULTS = """
    import ctypes, os, signal, time, psutil, torch, torchferry

    def load(collate):
        options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
        return iter(torchferry.DataLoader(range(9), **options))

    def crash_here(rows):
        ctypes.string_at(0)

    try:
        next(load(crash_here))
    except RuntimeError as error:
        assert "SIGSEGV" in str(error) and "crash_here" in str(error), error
    else:
        raise SystemExit("the crash went unnoticed")

    if (parent := os.fork()) == 0:
        batches = load(lambda rows: time.sleep(60) if rows[0] else os.getpid())
        with open("worker", "w") as file:
            print(next(batches), file=file)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(parent, 0)
    deadline = time.monotonic() + 10
    try:
        while psutil.Process(int(open("worker").read())).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the worker outlived its parent"
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks, to save imports of torch")
def test_a_crash_is_explained_and_a_busy_worker_ends_with_its_parent(tmp_path):
    succeed([*RUN, write_script(tmp_path, FAULTS)], cwd=tmp_path, env={"TORCHFERRY_PORTABLE": "1"})
