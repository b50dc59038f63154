"""Messages, batches and launches arrive as under stock pickling, and are rescued only where that fails."""

import argparse
import multiprocessing
import os
import pickle
import re

import numpy as np
import pytest
import torch
from support import QUICK_START, RUN, in_child, program, succeed
from torch.multiprocessing import reductions

import torchferry
from torchferry import _platform
from torchferry._serialization import stock
from torchferry._serialization.messages import dump_message, receive_storage
from torchferry._serialization.pickle_context import InheritedDescriptor
from torchferry._torch_private import CAN_MOVE_STORAGE, shared_descriptor


def stock_bytes(obj):
    return bytes(stock.ForkingPickler.dumps(obj))


def one_batch(make, start_method=QUICK_START):
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    [batch] = torchferry.DataLoader([0], collate_fn=lambda _: make(), **options)
    return batch


def arrays():
    found = []
    for rows in (2, 3000):
        table = np.arange(rows * 12.0).reshape(rows, 4, 3)
        found += [table, table, table[1:], table[::-1], table.T, table.transpose(1, 0, 2), table[:, :1].copy().T]
        found += [table.astype(">f4"), np.frombuffer(table.tobytes()), np.broadcast_to(table[0], table.shape)]
        found += [table.astype("M8[s]"), table.astype(">i4,<f4"), np.ma.masked_less(table, 5), table.astype(object)]
    return found


def describe(found):
    facts = [(type(a), a.dtype, a.shape, a.strides, a.flags.writeable, a.flags.owndata, a.tolist()) for a in found]
    return facts, [(a is b, np.may_share_memory(a, b)) for a in found for b in found]


def test_arrays_arrive_as_stock_pickling_gives_them():
    expected = describe(pickle.loads(stock_bytes(arrays())))
    assert describe(one_batch(arrays)) == expected
    assert describe(one_batch(lambda: (arrays(), lambda: None))[0]) == expected
    assert in_child(describe, arrays()) == expected


def test_views_in_a_batch_keep_their_strides_and_overlaps():
    def views(table):
        return [table[:, 3], table[5:9, 2:5], table[1000], table[1000, 8:], table[:0], table[:, 7].expand(2, -1)]

    def effects(tensors):
        for position, tensor in enumerate(tensors[:-1]):
            tensor += 10**position
        return [(tensor.stride(), tensor.tolist()) for tensor in tensors]

    def table():
        return torch.arange(2000 * 64).reshape(2000, 64)

    for choose in (lambda: views(table()), lambda: views(table())[:-1], lambda: views(table())[1:-1]):
        assert effects(one_batch(choose)) == effects(choose())


def test_a_tensor_in_a_batch_loses_what_torchs_queue_drops():
    def make():
        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad, weight.note = torch.ones(2), "dropped"
        return weight

    weight = one_batch(make)
    assert (type(weight), weight.requires_grad, weight.grad, vars(weight)) == (torch.nn.Parameter, True, None, {})
    weight, _ = one_batch(lambda: (make(), lambda: None))
    assert (weight.grad.tolist(), weight.note) == ([1, 1], "dropped")


@pytest.mark.linux
@pytest.mark.parametrize(("start_method", "on_purpose"), [("fork", True), ("spawn", True), ("spawn", False)])
def test_a_batch_that_views_shared_memory_stays_shared(start_method, on_purpose):
    table = torch.zeros(4, 3).share_memory_() if on_purpose else torch.zeros(4, 3)
    row, own = one_batch(lambda: (table[2], torch.ones(2).share_memory_()), start_method)
    row += 1
    assert (table.sum(dim=1).tolist(), own.tolist()) == ([0, 0, 3, 0], [1, 1])


def test_a_message_is_stock_bytes():
    for message in (
        1,
        [argparse.Namespace(reward=1.0)],
        arrays(),
        ValueError("text"),
        {"a": np.float32(1)},
        os.path.join,
    ):
        assert bytes(dump_message(message)) == stock_bytes(message)


@pytest.mark.linux
def test_a_failed_stock_attempt_leaves_no_descriptor_behind():
    tensors = [torch.zeros(2).share_memory_() for _ in range(5)]

    def descriptors_of_tensors():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum("/torch_" in link for link in links)

    before = descriptors_of_tensors()
    received, function = pickle.loads(dump_message((tensors, lambda: 7)))
    received[0] += 1
    pickle.loads(dump_message(multiprocessing.Pipe()))  # The resource sharer has then finished with the tensors.
    assert (tensors[0].tolist(), function(), descriptors_of_tensors()) == ([1, 1], 7, before)


@pytest.mark.linux
def test_a_message_takes_an_arena_only_when_the_descriptors_would_run_out(monkeypatch):
    monkeypatch.setattr(_platform, "descriptor_limit", lambda: len(os.listdir("/dev/fd")) + 100)
    for count, is_rescued in ((70, False), (400, True)):
        tensors = [torch.tensor(n) for n in range(count)]
        data = bytes(dump_message(tensors))
        assert (b"torchferry" in data) is is_rescued
        for tensor in pickle.loads(data):
            tensor += 1
        if CAN_MOVE_STORAGE or not is_rescued:  # With an older torch, an arena holds copies.
            assert torch.stack(tensors).tolist() == list(range(1, count + 1))


class StatusError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")
        self.code = code


def test_an_exception_that_stock_pickling_could_not_load_is_rescued():
    with pytest.raises(TypeError):
        pickle.loads(stock_bytes(StatusError(404, "gone")))
    error = pickle.loads(dump_message(StatusError(404, "gone")))
    assert (type(error), error.code, str(error)) == (StatusError, 404, "404: gone")


class Refuses:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        raise self.error


@pytest.mark.parametrize(
    ("message", "stock_class"),
    [
        ((n for n in ()), TypeError),
        (multiprocessing.get_context("spawn").Lock, RuntimeError),
        (Refuses(StatusError(1, "no")), StatusError),
        (Refuses(OSError(2, "no")), FileNotFoundError),
        (Refuses(pickle.PicklingError("no")), pickle.PicklingError),
    ],
)
def test_where_both_fail_the_error_is_ours_and_stocks(message, stock_class):
    with pytest.raises(stock_class, match=r"message\[0\]") as caught:
        dump_message([message() if callable(message) else message])
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, torchferry.TransferError) and isinstance(error, stock_class)


@pytest.mark.posix
@pytest.mark.parametrize("switches", ["", "--strict", "--without pickling"])
def test_launches_under_each_switch(switches):
    done = succeed([*RUN, *switches.split(), program("launches.py"), switches])
    repairs = re.findall(r'a tensor\'s (hooks|\.grad).* the repair "hooks"', done.stderr)
    assert sorted(repairs) == ([] if switches == "--strict" else [".grad", "hooks"])


@pytest.mark.linux
def test_a_storage_that_arrives_on_the_last_low_descriptor_takes_no_spare_one():
    def receive_many():
        import resource

        sent = torch.tensor([7], dtype=torch.uint8).share_memory_().untyped_storage()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        opened = [os.open(os.devnull, os.O_RDONLY)]
        while opened[-1] < 100:
            opened.append(os.dup(opened[0]))
        os.close(opened[0])  # As when another thread closes a file while the storage is on its way.
        kept = []
        for _ in range(40):
            arrived = InheritedDescriptor(os.dup(shared_descriptor(sent)))
            kept.append(receive_storage(reductions.rebuild_storage_fd, torch.UntypedStorage, arrived, 1))
            reductions.shared_cache.clear()  # Or torch would know the storage, and keep no more descriptors.
        sent[0] = 8
        return [storage[0] for storage in kept]

    assert in_child(receive_many) == [8] * 40


def test_a_gradient_warns_only_if_it_is_used_and_an_uncaught_start_leaves_its_argument_behind():
    before, after = succeed([*RUN, program("gradients_and_leftovers.py")]).stderr.split("cleared\n")
    assert before == ""
    assert after.count(".grad was sent") == after.count("left behind") == after.count("the global `scale`") == 1
