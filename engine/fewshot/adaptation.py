"""What the methods that train share: Algorithm 1, many support sets as one batch, and a head for each set.

Shapes: S support sets, B images in each, C channels, h w grid, N patches, K classes.
"""

import copy
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from models.mask_transformer import MaskTransformer
from models.segmenter.checkpoint import read_tensors, write_tensors
from models.segmenter.masks import IGNORE_INDEX, resize_mask
from models.segmenter.network import to_device

from ..cell_targets import count_class_pixels
from .protocol import EpisodeId, Task

LOSS_SCALE = 1024.0  # keeps fp16 gradients from underflowing
MAX_GPU_PATCHES = 2**17  # adapted at once, in whole support sets; more are no faster
GPU_BYTES_PER_PATCH = 2**18  # of the card's memory, which leaves half of it for cached features
# In order of preference. cuDNN's is the fastest with a mask, and 300 steps on one shape repay its planning.
ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH,
]  # fmt: skip
Heads = dict[str, Tensor]  # the parameters that adaptation trains, each (S, K, ...)


def adjust_prediction(log_probabilities: Tensor, novel_count: int, dim: int) -> Tensor:
    """The paper's Algorithm 1, in log space: K classes along `dim` become background and the last `novel_count`.

    Supports label base objects as background, so its probability is the sum over background and the base classes.
    The base classes' own probabilities become 0, and no label selects them, so they are dropped.
    """
    base, novel = log_probabilities.split([log_probabilities.shape[dim] - novel_count, novel_count], dim)
    return torch.cat([base.logsumexp(dim, keepdim=True), novel], dim)


class SupportBatch(NamedTuple):
    """S support sets. Each image's patches are packed into one row, since the decoder's head ignores their order."""

    embedded: Tensor  # (S * B, C, 1, N): the input of the decoder's `classify`
    padding_mask: Tensor  # (S * B, 1, N)
    patch_indices: Tensor  # (S * B, h, w): the patch at each grid position, with the edges repeated into the padding
    pixel_counts: Tensor  # (S, B, 1 + novel classes, rows, columns)
    seeds: list[int]  # for each set's random classes

    @property
    def novel_count(self) -> int:
        return self.pixel_counts.shape[2] - 1

    def upsample_to_cells(self, logits: Tensor) -> Tensor:
        """Map packed `logits` (S * B, K, 1, N) to float32 (S, B, K, rows, columns), aligned with `pixel_counts`."""
        S, B, _, rows, columns = self.pixel_counts.shape
        indices = self.patch_indices.flatten(1)[:, None].expand(-1, logits.shape[1], -1)
        on_grid = logits.flatten(2).float().gather(2, indices).unflatten(2, self.patch_indices.shape[1:])
        return F.interpolate(on_grid, (rows, columns), mode="bilinear").unflatten(0, (S, B))


def load_supports(task: Task, episode_ids: list[EpisodeId]) -> SupportBatch:
    """Every batch has the task's largest grid, so that no loss term can depend on which sets share a batch."""
    model = task.model
    device = model.device
    max_h, max_w = task.max_grid
    patches = []
    patch_indices = []
    pixel_counts = []
    for support in (support for episode_id in episode_ids for support in task.supports(episode_id)):
        feature_maps, labels = task.load(support)
        with model.autocast(device):
            [embedded] = model.decoder.embed(feature_maps)
        _, h, w = embedded.shape
        patches.append(embedded.flatten(1).T)
        patch_indices.append(torch.arange(max_h).clamp(max=h - 1)[:, None] * w + torch.arange(max_w).clamp(max=w - 1))
        resized = to_device(torch.from_numpy(resize_mask(labels, (w * model.stride, h * model.stride))), device)
        padding = (0, (max_w - w) * model.stride, 0, (max_h - h) * model.stride)
        padded = F.pad(resized.long(), padding, value=IGNORE_INDEX)
        pixel_counts.append(count_class_pixels(padded[None], 1 + len(task.novel), model.stride))
    patch_counts = torch.tensor([len(image_patches) for image_patches in patches])
    padding_mask = torch.arange(int(patch_counts.max())) >= patch_counts[:, None]
    return SupportBatch(
        pad_sequence(patches, batch_first=True).mT[:, :, None],
        padding_mask[:, None].to(device),
        torch.stack(patch_indices).to(device),
        torch.cat(pixel_counts).unflatten(0, (len(episode_ids), -1)),
        [random.Random(f"{task.seed} {run} {index}").getrandbits(32) for run, index in episode_ids],
    )


def initialize_heads(decoder: Any, novel_count: int, seeds: list[int]) -> Heads:
    """Return trainable copies of the decoder's head, each with `novel_count` random classes from one of `seeds`."""
    heads = []
    for seed in seeds:
        grown = copy.deepcopy(decoder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            grown.grow(novel_count)
        if isinstance(grown, MaskTransformer):
            norm = grown.mask_norm
            heads.append({"cls_emb": grown.cls_emb[0], "weight": norm.weight[:, None], "bias": norm.bias[:, None]})
        else:
            heads.append({"weight": grown.classifier.weight.flatten(1), "bias": grown.classifier.bias[:, None]})
    return {name: x.detach().requires_grad_() for name, x in stack_heads(heads).items()}


def stack_heads(heads: list[dict[str, Tensor]]) -> Heads:
    return {name: torch.stack([head[name] for head in heads]) for name in heads[0]}


def repeat_heads(heads: Heads, image_count: int) -> Heads:
    """Map (S, ...) to (S * B, ...), for `image_count` = S * B images."""
    return {name: x.repeat_interleave(image_count // len(x), 0) for name, x in heads.items()}


def normalize_cosines(decoder: MaskTransformer, cosines: Tensor, heads: Heads) -> Tensor:
    """Apply the norm across classes with each image's own weight and bias: (images, N, K) -> (images, K, N)."""
    return F.layer_norm(cosines, cosines.shape[2:], eps=decoder.mask_norm.eps).mT * heads["weight"] + heads["bias"]


def classify(decoder: Any, heads: Heads, embedded: Tensor, padding_mask: Tensor | None = None) -> Tensor:
    """Like `decoder.classify`, with each set's head in place of the decoder's: (S * B, C, h, w) -> (S * B, K, h, w)."""
    heads = repeat_heads(heads, len(embedded))
    if isinstance(decoder, MaskTransformer):
        logits = normalize_cosines(decoder, decoder.compare_to_classes(embedded, heads["cls_emb"], padding_mask), heads)
    else:
        logits = heads["weight"] @ embedded.flatten(2) + heads["bias"]
    return logits.unflatten(2, embedded.shape[2:])


def check_finite(parameters: Iterable[Tensor]) -> None:
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise FloatingPointError("adaptation turned NaN or infinite. Try a lower --lr.")


def get_default_batch_size(task: Task) -> int:
    """Return how many support sets are adapted at once: one on a CPU, and on a GPU as many as keep it busy."""
    device = task.model.device
    if device.type != "cuda":
        return 1
    _, total_bytes = torch.cuda.mem_get_info(device)
    max_h, max_w = task.max_grid
    patches_per_set = len(task.supports(EpisodeId(0, 0))) * max_h * max_w
    return max(1, min(MAX_GPU_PATCHES, total_bytes // GPU_BYTES_PER_PATCH) // patches_per_set)


def get_head_path(task: Task, method: str, episode_id: EpisodeId) -> Path:
    return task.progress_directory / f"{method}-run{episode_id.run}-set{episode_id.episode}.pt"


def iterate_pending_episodes(task: Task, method: str) -> Iterator[list[EpisodeId]]:
    """Yield batches of the episodes for which `method` has saved no head."""

    def count_max_pixels(episode_id: EpisodeId) -> int:
        sizes = (task.dataset.resizer.compute_size(*support.sample.size) for support in task.supports(episode_id))
        return max(width * height for width, height in sizes)

    pending = [episode_id for episode_id in task.episodes if not get_head_path(task, method, episode_id).exists()]
    pending.sort(key=count_max_pixels)  # a batch is padded to its largest image
    batch_size = task.batch or get_default_batch_size(task)
    total = len(task.episodes)
    with tqdm(desc=f"adapting by {method}", total=total, initial=total - len(pending), unit="set") as progress:
        for start in range(0, len(pending), batch_size):
            episode_ids = pending[start : start + batch_size]
            yield episode_ids
            progress.update(len(episode_ids))


def save_heads(task: Task, method: str, episode_ids: list[EpisodeId], heads: Heads) -> None:
    check_finite(heads.values())
    for index, episode_id in enumerate(episode_ids):
        head = {name: x[index].detach().cpu().clone() for name, x in heads.items()}
        write_tensors(head, get_head_path(task, method, episode_id))


def load_heads(task: Task, method: str) -> dict[EpisodeId, dict[str, Tensor]]:
    heads = {episode_id: read_tensors(get_head_path(task, method, episode_id)) for episode_id in task.episodes}
    return {key: {name: x.to(task.model.device) for name, x in head.items()} for key, head in heads.items()}
