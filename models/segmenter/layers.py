"""From scores on a grid to labels at an image's size, and padding that leaves those labels unchanged.

Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_CHUNK_SCORES = 2**22  # scores of one image that are held at full size at once
MAX_CHANNELS_FIRST_CLASSES = 12  # with more, a CPU upsamples faster in the channels-last layout


def label_maps(scores: Tensor, size: Sequence[int], labels: Tensor | None = None) -> Tensor:
    """Return the argmax (B, H, W) of `scores` (B, K, h, w), bilinearly upsampled to `size` in chunks of rows.

    It is uint8. With `labels` (B, K), each channel index is replaced by its label, in that dtype.
    """
    H, W = size
    B, K, _, w = scores.shape
    is_channels_last = scores.is_cpu and K > MAX_CHANNELS_FIRST_CLASSES
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    scores = scores.float().contiguous(memory_format=layout)

    def compute_labels(chunk: Tensor, row_count: int) -> Tensor:
        channels = F.interpolate(chunk, (row_count, W), mode="bilinear").max(1).indices
        return channels.byte() if labels is None else labels.gather(1, channels.flatten(1)).view_as(channels)

    chunk_rows = max(1, MAX_CHUNK_SCORES // (K * W))
    if chunk_rows >= H:
        return compute_labels(scores, H)
    chunks = F.interpolate(scores, (H, w), mode="bilinear").split(chunk_rows, 2)
    # Allocated between the chunks' large temporaries, the outputs could fragment the heap by gigabytes.
    dtype = torch.uint8 if labels is None else labels.dtype
    outputs = [scores.new_empty(B, chunk.shape[2], W, dtype=dtype) for chunk in chunks]
    return torch.cat([output.copy_(compute_labels(x, x.shape[2])) for output, x in zip(outputs, chunks)], 1)


def stack_edge_padded(feature_maps: Sequence[Tensor]) -> Tensor:
    """Stack maps (C, h, w) into a channels-last (B, C, h, w), padding each with copies of its last row and column.

    Bilinear upsampling replicates edges too, so inside each map it gives the same values as without padding.
    """
    channels, height, width = map(max, zip(*(x.shape for x in feature_maps)))
    batch = feature_maps[0].new_empty(len(feature_maps), height, width, channels).permute(0, 3, 1, 2)
    for padded, x in zip(batch, feature_maps):
        _, h, w = x.shape
        padded[:, :h, :w] = x
        padded[:, :h, w:] = x[:, :, -1:]
        padded[:, h:] = padded[:, h - 1 : h]
    return batch
