"""What a training step draws at random. It depends only on the seed and the step, so a resumed run is exact."""

import math

import numpy as np
import torch

from .. import distributed


def sample_batch_indices(
    sample_count: int, batch_size: int, step: int, seed: int, sort_keys: np.ndarray | None = None
) -> list[int]:
    """Return the indices of the batch at `step`, counted from 0. Each epoch is a new permutation.

    With `sort_keys`, a number for each sample, a batch holds samples whose keys are close.
    """
    steps_per_epoch = math.ceil(sample_count / batch_size)
    epoch, batch_index = divmod(step, steps_per_epoch)
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(sample_count)
    if sort_keys is not None:
        order = order[sort_keys[order].argsort(kind="stable")]
        batch_index = rng.permutation(steps_per_epoch)[batch_index]
    return order[batch_index * batch_size :][:batch_size].tolist()


def seed_step(seed: int, step: int) -> None:
    """Seed dropout for `step`, differently in each process."""
    seeds = np.random.SeedSequence([seed, step + 1]).generate_state(distributed.get_world_size())
    torch.manual_seed(int(seeds[distributed.get_rank()]))
