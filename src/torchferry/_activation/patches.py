"""The few places where torchferry takes over from multiprocessing and torch.

This module is loaded as torch finishes importing, possibly from the middle of another of our modules. So at the top it
imports none that needs torch: each patch does that when it is first used.
"""

import functools
import importlib
import multiprocessing.context
import os
from multiprocessing import reduction
from typing import Any

import torch.multiprocessing
import torch.utils.data

from torchferry._activation import python_path
from torchferry._activation.lightning import watch_lightning
from torchferry._activation.pools import watch_pools
from torchferry._process import gloo_exit
from torchferry._transfer.code import script


def _start_process(process: Any) -> Any:
    from torchferry._process.children import start_process

    return start_process(process)


def _dump_message(pickler: type, obj: Any, protocol: int | None = None) -> memoryview:
    from torchferry._transfer.messages import dump_message, dump_with

    # A subclass has its own way to pickle.
    return dump_message(obj, protocol) if pickler is reduction.ForkingPickler else dump_with(pickler, obj, protocol)


def _get_iterator(loader: Any) -> Any:
    from torchferry._loader.iterator import make_iterator

    return make_iterator(loader)


def _replace_start_processes() -> None:
    module: Any = importlib.import_module("torch.multiprocessing.spawn")
    original = module.start_processes

    @functools.wraps(original)
    def start_processes(
        fn: Any,
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
        **newer_options: Any,
    ) -> Any:
        from torchferry._process.ranks import start_ranks

        if any(option is not None for option in newer_options.values()):  # Its processes still start through us.
            return original(fn, args, nprocs, join, daemon, start_method, **newer_options)
        context = start_ranks(fn, args, nprocs, daemon=daemon, start_method=start_method)
        while join and not context.join():
            pass
        return None if join else context

    module.start_processes = torch.multiprocessing.start_processes = start_processes  # type: ignore[attr-defined]


@functools.cache
def apply() -> None:
    for name in ("SpawnProcess", "ForkServerProcess"):
        if process_class := getattr(multiprocessing.context, name, None):
            process_class._Popen = staticmethod(_start_process)
    # Queues hold their own name for the class, so the class itself is changed.
    reduction.ForkingPickler.dumps = classmethod(_dump_message)  # type: ignore[method-assign, assignment]
    loader_class: Any = torch.utils.data.DataLoader
    if hasattr(loader_class, "_get_iterator"):
        loader_class._get_iterator = functools.wraps(loader_class._get_iterator)(_get_iterator)
    _replace_start_processes()
    script.read_early()
    watch_lightning()
    watch_pools()
    gloo_exit.wait_at_exit()


def install() -> None:
    """Do what `torchferry run` does, for this process and those that it starts. A second call changes nothing."""
    os.environ["PYTHONPATH"] = python_path(os.environ)
    apply()
