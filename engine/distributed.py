"""Several processes under torchrun. With one process, every function here is a no-op.

Only the main process prints and writes. Each process takes its shard of every batch, of the validation list, or of the
images to predict.
"""

import argparse
import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from itertools import cycle, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from models.segmenter.files import InputError
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.network import EncoderDecoder, select_device

PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # the others wait while the main process fills the feature cache
Value = TypeVar("Value")


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


@contextmanager
def init_distributed(args: argparse.Namespace, trains: bool = True) -> Iterator[None]:
    """Join torchrun's process group, if there is one, and set `args.device` to this process's GPU.

    Only training needs one GPU for each process. Without `trains`, the processes share the GPUs round-robin.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    on_gpus = select_device(args.device).type == "cuda"
    if on_gpus:
        local_rank = int(os.environ["LOCAL_RANK"])
        if trains:
            args.device = f"cuda:{local_rank}"
        elif args.device in (None, "cuda"):
            args.device = f"cuda:{local_rank % torch.cuda.device_count()}"
        torch.cuda.set_device(select_device(args.device))
    # torch would import this later, and keep the group in its default arguments. Its threads could then abort the exit.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group("nccl" if on_gpus and trains else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    with ExitStack() as stack:
        if not is_main_process():
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w", encoding="utf-8"))))
        yield
    dist.destroy_process_group()


@contextmanager
def run_main_process_first() -> Iterator[None]:
    """Run the block in the main process before the others, which then find downloads and caches ready."""
    if not is_main_process():
        dist.barrier()
    yield
    if is_main_process() and get_world_size() > 1:
        dist.barrier()


def broadcast_object(value: Any) -> Any:
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_reduce_sum(x: Tensor) -> Tensor:
    """Sum `x` over all processes, in place."""
    if get_world_size() > 1:
        dist.all_reduce(x)
    return x


def shard_by_rank(items: list[Value]) -> list[Value]:
    return items[get_rank() :: get_world_size()]


def check_batch_size(batch_size: int) -> None:
    if batch_size % get_world_size():
        raise InputError(f"--batch must be a multiple of the world size ({get_world_size()}), got {batch_size}.")


def shard_batch(batch: list[Value], min_size: int = 1) -> list[Value]:
    """Return this process's part of `batch`. An epoch's last batch repeats until every process has `min_size`."""
    if get_world_size() == 1:
        return batch
    return shard_by_rank(list(islice(cycle(batch), max(len(batch), min_size * get_world_size()))))


def compute_loss_weights(*micro_batch_labels: Tensor) -> list[Tensor | float]:
    """Return a weight for each micro-batch's mean loss, so that the gradient is the mean over all labeled pixels."""
    if get_world_size() == 1 and len(micro_batch_labels) == 1:
        return [1.0]
    pixel_counts = torch.stack([(labels != IGNORE_INDEX).sum() for labels in micro_batch_labels])
    total = all_reduce_sum(pixel_counts.sum()).clamp(min=1)
    return list(get_world_size() * pixel_counts / total)  # DistributedDataParallel averages over the processes


def wrap_model(model: EncoderDecoder) -> Any:
    """Return `model` in DistributedDataParallel, with synchronized BatchNorm on GPUs."""
    if get_world_size() == 1:
        return model
    if model.device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    skips_maps = not model.frozen and model.stride != model.encoder.strides[0]
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=skips_maps)


def sync_gradients(parallel_model: Any, enabled: bool) -> AbstractContextManager:
    """Unless `enabled`, a backward pass in this context accumulates gradients without averaging them."""
    return nullcontext() if enabled or get_world_size() == 1 else parallel_model.no_sync()


def broadcast_buffers(module: nn.Module) -> None:
    """On a CPU each process has its own BatchNorm statistics. Give all those of the main process, which are saved."""
    if get_world_size() > 1:
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)
