"""What the words in a stream's code suggest about it, where its first batch cannot tell."""

from typing import Any

from torch.utils.data import ChainDataset

from torchferry._errors import warn_once
from torchferry._loader.reading import holdings
from torchferry._loader.reading.recipe import Recipe
from torchferry._loader.reading.sharding import shard

_RANK_WORDS = {
    *("get_rank", "get_world_size", "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID", "rank", "world_size"),
    *("global_rank", "local_rank", "process_index", "num_processes", "num_replicas"),
}
_SEEDING_WORDS = {"seed", "manual_seed", "set_seed", "seed_everything", "setstate", "set_state", "set_rng_state"}


def knows_of_ranks(stream: Any) -> bool:
    return not _RANK_WORDS.isdisjoint(holdings.words_in_code(stream, users_only=True))


def shards_itself(recipe: Recipe) -> bool:
    words = holdings.words_in_code(recipe.dataset, users_only=False)
    own = holdings.words_in_code(recipe.dataset, users_only=True)
    if f"{shard.__module__}.shard" in own or {"torchferry", "shard"} <= own:  # Ours works in any order.
        return False
    has_users_init = recipe.worker_init_fn is not None and holdings.words_in_code(
        recipe.worker_init_fn, users_only=True
    )
    return "get_worker_info" in words or bool(has_users_init) or knows_of_ranks(recipe.dataset)


def may_seed_itself(stream: Any) -> bool:
    return not _SEEDING_WORDS.isdisjoint(holdings.words_in_code(stream, users_only=False))


def mentions_sharding(stream: Any) -> bool:
    return not {"shard", "get_worker_info"}.isdisjoint(holdings.words_in_code(stream, users_only=False))


def shares_state(stream: Any) -> bool:
    """Whether it holds a queue, value, lock or proxy of multiprocessing."""
    return any(str(type(obj).__module__).startswith("multiprocessing.") for _, obj in holdings.walk(stream, ""))


def warn_of_unsplit_parts(recipe: Recipe) -> None:
    """For readers that were found to split a stream: in a chain, that was seen only of its first part."""
    parts = recipe.dataset.datasets if type(recipe.dataset) is ChainDataset else ()
    if recipe.worker_init_fn is not None or not isinstance(parts, list | tuple):
        return
    for part in parts:
        if not mentions_sharding(part):
            warn_once(
                f"this ChainDataset begins with a stream that shards itself, but its part {type(part).__qualname__} "
                "does not seem to, so each reader repeats that part. Use torchferry.shard in its __iter__ too."
            )
