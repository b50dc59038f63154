"""Every change that torchferry makes to torch, Python or a library: the table, the switches and the one mechanism.

Code that belongs to a patch asks `Patch.NAME.is_on` before it acts, and changes another library only with `replace`.
"""

import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torchferry._errors import warn_once


class Kind(enum.Enum):
    #: Acts only where the program cannot tell, apart from the clock.
    SPEED = "speed"
    #: Acts only where the stock code would raise or hang.
    RESCUE = "rescue"
    #: Acts where the stock code runs and is probably wrong, and warns when that made a difference.
    REPAIR = "repair"


class Patch(enum.Enum):
    """The names are public, and stay for good."""

    LOADER = (
        "loader",
        Kind.SPEED,
        "DataLoader._get_iterator BaseProcess.start UntypedStorage._new_shared torch_geometric.data.batch.collate "
        "DynamicInheritanceGetter.__call__ BatchEncoding.convert_to_tensors "
        "torch.utils.data._utils.worker._worker_info sys.tracebacklimit fit_loop._set_sampler_epoch "
        "lightning.fabric.utilities.data._reinstantiate_wrapped_cls "
        "_FitLoop.on_save_checkpoint _FitLoop._load_combined_loader_states "
        "accelerate.data_loader.prepare_data_loader accelerate.data_loader.skip_first_batches",
        "Workers start sooner, batches come through reused shared memory, and graphs and tokens are batched faster.",
    )
    FORK_SERVER = (
        "fork-server",
        Kind.SPEED,
        "SpawnProcess._Popen ForkServerProcess._Popen os.getppid _Environ.__getitem__ Random.seed",
        "A spawned child is forked from a server that has already imported torch.",
    )
    SPARES = (
        "spares",
        Kind.SPEED,
        "",
        "On macOS and Windows, the next epoch's workers import torch while this epoch runs.",
    )
    STATUS = (
        "status",
        Kind.SPEED,
        "",
        "A sleeping thread in each process lets `torchferry status` read its stack.",
    )
    PICKLING = (
        "pickling",
        Kind.RESCUE,
        "SpawnProcess._Popen ForkServerProcess._Popen ForkingPickler.dumps "
        "HydraConfig.initialized OmegaConf.has_resolver OmegaConf.register_new_resolver OmegaConf.register_resolver "
        "OmegaConf.legacy_register_resolver wandb.log "
        "ProcessPoolExecutor.submit Pool.__init__ Pool.apply_async Pool.map Pool.map_async Pool.starmap "
        "Pool.starmap_async Pool.imap Pool.imap_unordered "
        "UntypedStorage.is_shared UntypedStorage.share_memory_ torch.multiprocessing.reductions.rebuild_storage_fd "
        "RecordBatchFileReader.__init__ ParquetFile.__init__ InferenceSession.__init__ VideoReader.__init__ "
        "SessionOptions.add_* SessionOptions.register_* SessionOptions.set_* "
        "VideoCapture.__init__ VideoCapture.open VideoCapture.set",
        "Lambdas, local classes, open handles, missing globals and any number of tensors reach another process.",
    )
    COLLATE = (
        "collate",
        Kind.RESCUE,
        "DataLoader._get_iterator",
        "Graphs, dataclasses, paths and None are batched where default_collate raises.",
    )
    RANKS = (
        "ranks",
        Kind.RESCUE,
        "torch.multiprocessing.start_processes torch.distributed.destroy_process_group",
        "The rank that failed first is blamed, daemons may start ranks, and gloo ends without a hang or an abort.",
    )
    WORKER_RESTART = (
        "worker-restart",
        Kind.RESCUE,
        "DataLoader._get_iterator",
        "A worker that is killed is replaced, and its batches are made again.",
    )
    SLOW_START = (
        "slow-start",
        Kind.RESCUE,
        "DataLoader._get_iterator",
        "A loader's timeout does not count the first minute that a spawned worker spends importing and unpickling.",
    )
    FORK_SAFETY = (
        "fork-safety",
        Kind.RESCUE,
        "SummaryWriter._get_file_writer SummaryWriter.flush SummaryWriter.close",
        "OpenMP works in any forked child, and thread pools in a forked worker or rank.",
    )
    SPAWN_FALLBACK = (
        "spawn-fallback",
        Kind.RESCUE,
        "DataLoader._get_iterator",
        "Workers that cannot work in a fork are started again without fork.",
    )
    IN_PROCESS_FALLBACK = (
        "in-process-fallback",
        Kind.RESCUE,
        "DataLoader._get_iterator",
        "A loader whose workers need an object that cannot be sent to them reads in the training process.",
    )
    GLOBALS = (
        "globals",
        Kind.REPAIR,
        "",
        "A spawned child gets the globals that the program changed after its top level.",
    )
    HOOKS = (
        "hooks",
        Kind.REPAIR,
        "",
        "Tensor and optimizer hooks, gradients and module.compile() reach a spawned child.",
    )
    PROCESS_STATE = (
        "process-state",
        Kind.REPAIR,
        "logging.Logger.addHandler",
        "torch's switches, logging, warning filters and the state of libraries reach a spawned child.",
    )
    OPEN_FILES = (
        "open-files",
        Kind.REPAIR,
        "logging.FileHandler._open",
        "A forked child has its own position in each file, a memmap stays mapped, and no log is erased.",
    )
    CONNECTIONS = (
        "connections",
        Kind.REPAIR,
        "HTTPConnection.putrequest HTTPConnectionPool._get_conn HTTP11Connection.handle_request "
        "HTTP2Connection.handle_request _ConnectionRecord.get_connection Connection.wait psycopg2._connect "
        "DictCursor.execute RealDictCursor.execute NamedTupleCursor.execute",
        "A forked child makes its own connection where it would have used one that its parent keeps alive.",
    )
    RANK_PARAMETERS = (
        "rank-parameters",
        Kind.REPAIR,
        "torch.distributed.init_process_group DistributedDataParallel.__init__",
        "Each rank trains its own copy of the CPU parameters that it was passed.",
    )
    REPEATED_STREAM = (
        "repeated-stream",
        Kind.REPAIR,
        "DataLoader._get_iterator get_worker_info.__code__ torch.utils.data._utils.worker._torchferry_look",
        "A batch that every worker of an IterableDataset makes alike is delivered once.",
    )
    MIXED_DTYPES = (
        "mixed-dtypes",
        Kind.REPAIR,
        "DataLoader._get_iterator",
        "A worker promotes samples of mixed dtypes, as a loader with no workers does.",
    )
    PREPARE_DATA = (
        "prepare-data",
        Kind.REPAIR,
        "_DataConnector.prepare_data call._call_lightning_datamodule_hook call._call_lightning_module_hook",
        "What Lightning's prepare_data sets on one rank reaches the others.",
    )

    def __init__(self, label: str, kind: Kind, replaces: str, reason: str) -> None:
        self.label, self.kind, self.replaces, self.reason = label, kind, tuple(replaces.split()), reason
        #: A plain attribute, since hot paths read it.
        self.is_on = True

    def record(self, topic: str, detail: str) -> None:
        """Tell the doctor, if it is watching, that this patch acted."""
        for listener in listeners:
            listener(self, topic, detail)

    def warn(self, message: str) -> None:
        """Tell the user, once, what this patch did and how to turn it off."""
        switches = f"--without {self.label}" + (" or --strict" if self.kind is Kind.REPAIR else "")
        warn_once(f'{message} (This is the {self.kind.value} "{self.label}". {switches} turns it off.)')


#: Each is called with (patch, topic, detail) when a patch acts. Empty unless the doctor is watching.
listeners: list[Callable[[Patch, str, str], None]] = []


# Switches

#: Starts the PYTHONPATH entry that lists the patches that are off. A launcher that forwards the entry which turns
#: torchferry on thus cannot drop the switches, as it could drop a variable of our own.
SWITCHES_PREFIX = os.path.join(os.path.dirname(__file__), "_activation", "site", "without=")


def patches_named(names: Iterable[str], *, strict: bool = False) -> set[Patch]:
    """The patches that `--without NAME` and `--strict` leave out."""
    known = {patch.label: {patch} for patch in Patch} | {"all": set(Patch)}
    chosen = {patch for patch in Patch if strict and patch.kind is Kind.REPAIR}
    for name in names:
        if name not in known:
            raise ValueError(f"there is no patch named {name!r}. The names are: {', '.join(known)}")
        chosen |= known[name]
    return chosen


def switched_off() -> set[Patch]:
    return {patch for patch in Patch if not patch.is_on}


def is_strict() -> bool:
    return not any(patch.is_on for patch in Patch if patch.kind is Kind.REPAIR)


def switch_off(patches: Iterable[Patch]) -> None:
    """Nothing turns a patch on again, so a script's own `install()` cannot undo `run --strict`."""
    for patch in patches:
        patch.is_on = False


def listed_in(path_entries: Iterable[str]) -> set[Patch]:
    """The patches that entries of PYTHONPATH turn off. The entries may come from an installation elsewhere."""
    marker = os.path.join("_activation", "site", "without=")
    labels = {label for entry in path_entries for label in entry.partition(marker)[2].split(",")}
    return {patch for patch in Patch if patch.label in labels}


switch_off(listed_in(os.environ.get("PYTHONPATH", "").split(os.pathsep)))


# The mechanism


class Replacement(NamedTuple):
    patch: Patch | None
    owner: object
    name: str
    #: What the owner's own `__dict__` held, or `_ABSENT` if it inherited the attribute or had none.
    original: object
    value: object


_ABSENT = object()
#: By the id of the owner, and the name.
replacements: dict[tuple[int, str], Replacement] = {}


def replace(patch: Patch | None, owner: object, name: str, value: object) -> None:
    """Assign to an attribute of another library's module or class, and keep the original.

    `patch` is None for an observer, such as the doctor, which changes no result and has no switch.
    """
    held = vars(owner).get(name, _ABSENT) if isinstance(owner, type | type(sys)) else getattr(owner, name, _ABSENT)
    earlier = replacements.get((id(owner), name))
    replacements[id(owner), name] = Replacement(patch, owner, name, earlier.original if earlier else held, value)
    setattr(owner, name, value)


def wrap(patch: Patch, owner: object, name: str, around: Callable[..., object]) -> None:
    """`replace` a function or method. A call of it then runs `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    replace(patch, owner, name, wrapper)


def replace_in_modules(patch: Patch | None, name: str, original: object, value: object) -> None:
    """Replace a function in every module that has it, also those that ran `from library import name`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)) and object.__getattribute__(module, "__dict__").get(name) is original:
            replace(patch, module, name, value)


def restore(owner: object, name: str) -> None:
    original = replacements.pop((id(owner), name)).original
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


@contextlib.contextmanager
def replaced(patch: Patch, owner: object, name: str, value: object) -> Iterator[None]:
    """`replace`, for the length of a `with` block."""
    replace(patch, owner, name, value)
    try:
        yield
    finally:
        restore(owner, name)
