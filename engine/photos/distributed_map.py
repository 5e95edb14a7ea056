"""predict.py under torchrun: each process works on its shard of the images, and the main one gathers the results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, zip_longest
from typing import TypeVar

import torch

from models.segmenter.files import CORES

from .. import distributed

GATHER_COUNT = 128  # results from each process at once; each gather waits for the slowest process
Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Undo torchrun's default of one thread, for work of the main process that the others wait for."""
    thread_count = torch.get_num_threads()
    if distributed.get_world_size() > 1 and thread_count == 1:
        torch.set_num_threads(min(CORES, torch.cpu.get_capabilities().get("num_physical_cores", CORES)))
    yield
    torch.set_num_threads(thread_count)


def map_distributed(
    function: Callable[[list[Item]], Iterator[Result]], items: list[Item], gather_count: int = GATHER_COUNT
) -> Iterator[Result]:
    """Call `function` on this process's shard of `items`. It must yield one result for each, and never None.

    The main process yields all the results, interleaved as the shards were, and the others yield none.
    """
    world_size = distributed.get_world_size()
    results = function(distributed.shard_by_rank(items))
    if world_size == 1:
        yield from results
        return
    for _ in range(0, len(items), world_size * gather_count):
        chunks: list[list[Result]] = [[] for _ in range(world_size)]
        chunk = list(islice(results, gather_count))
        torch.distributed.gather_object(chunk, chunks if distributed.is_main_process() else None)
        yield from (result for row in zip_longest(*chunks) for result in row if result is not None)
