"""SSformer's cross-entropy, on every pixel.

Shapes: B batch, H W pixels, h w grid, K classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from models.segmenter.masks import IGNORE_INDEX


def build_interpolation_matrix(old_size: int, new_size: int, like: Tensor) -> Tensor:
    """Return (new_size, old_size): linear interpolation along one axis."""
    identity = torch.eye(old_size, device=like.device)
    return F.interpolate(identity[None], new_size, mode="linear")[0].T.to(like.dtype)


def upsample_logits(logits: Tensor, H: int, W: int) -> Tensor:
    """Upsample (B, K, h, w) bilinearly to (B, H, W, K), in their own precision.

    In half precision matrix products are nearly free, and spare a GPU the atomic additions of interpolation.
    """
    logits = logits.contiguous(memory_format=torch.channels_last)
    if logits.dtype == torch.float32:
        return F.interpolate(logits, (H, W), mode="bilinear").permute(0, 2, 3, 1)
    B, K, h, w = logits.shape
    x = logits.permute(0, 2, 3, 1).reshape(B * h, w, K)
    x = build_interpolation_matrix(w, W, x).expand(B * h, W, w) @ x  # (B * h, W, K)
    x = build_interpolation_matrix(h, H, x).expand(B, H, h) @ x.view(B, h, W * K)  # (B, H, W * K)
    return x.view(B, H, W, K)


def interpolate_between_cells(x: Tensor, dim: int, stride: int) -> Tensor:
    """Replace the axis `dim` of n cells by two, (n + 1, `stride`): the pixels between neighboring cells' centers."""
    cell_count = x.shape[dim]
    before = torch.cat([x.narrow(dim, 0, 1), x], dim).unsqueeze(dim + 1)
    after = torch.cat([x, x.narrow(dim, cell_count - 1, 1)], dim).unsqueeze(dim + 1)
    weights = ((torch.arange(stride, device=x.device) + 0.5) / stride).view(-1, *[1] * (x.dim() - dim - 1))
    return before * (1 - weights) + after * weights


def sum_fused_cross_entropy(logits: Tensor, labels: Tensor, stride: int) -> Tensor:
    """The same loss for an even `stride`, from broadcasts and sums alone.

    torch.compile fuses those in both passes. It would turn the backward pass of `F.interpolate` into atomic additions.
    """
    x = logits.permute(0, 2, 3, 1).float()  # (B, h, w, K)
    x = interpolate_between_cells(x, 1, stride)  # (B, h + 1, stride, w, K)
    x = interpolate_between_cells(x, 3, stride)  # (B, h + 1, stride, w + 1, stride, K)
    padded = F.pad(labels.int(), [stride // 2] * 4, value=IGNORE_INDEX).view(x.shape[:-1])
    is_target = padded[..., None] == torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    losses = x.logsumexp(-1) - (x * is_target).sum(-1)
    return (losses * (padded != IGNORE_INDEX)).sum()


def sum_cross_entropy(logits: Tensor, labels: Tensor, checkpointing: bool = False) -> Tensor:
    """Sum the cross-entropy of upsampled `logits` (B, K, h, w) over the labeled pixels of `labels` (B, H, W).

    With `checkpointing`, only one image's upsampled logits are in memory at a time.
    """
    if checkpointing:
        pairs = zip(logits.split(1), labels.split(1))
        return torch.stack([checkpoint(sum_cross_entropy, *pair, use_reentrant=False) for pair in pairs]).sum()
    h, w = logits.shape[2:]
    stride = labels.shape[1] // h
    has_even_stride = stride % 2 == 0 and labels.shape[1:] == (stride * h, stride * w)
    if torch.compiler.is_compiling() and has_even_stride and logits.is_cpu:  # it is untested on a GPU
        return sum_fused_cross_entropy(logits, labels, stride)
    rows = upsample_logits(logits, *labels.shape[1:]).flatten(0, 2)  # (B * H * W, K): the softmax axis is contiguous
    losses = F.cross_entropy(rows, labels.flatten().long(), ignore_index=IGNORE_INDEX, reduction="none")
    return losses.sum(dtype=torch.float32)
