"""The targets of the few-shot losses: each class's pixel count in small cells.

Shapes: B batch, H W pixels, h w grid, K classes.
"""

import torch
from torch import Tensor

CELL_SIZE = 7  # pixels


def count_class_pixels(labels: Tensor, num_classes: int, stride: int) -> Tensor:
    """Map int64 `labels` (B, H, W) to (B, K, rows, columns): each class's pixel count in cells of about CELL_SIZE.

    The cells subdivide the grid of logits that have this `stride`. Ignored pixels are not counted.
    """
    B, H, W = labels.shape
    cells_per_logit = max(1, round(stride / CELL_SIZE))
    rows = H // stride * cells_per_logit
    columns = W // stride * cells_per_logit
    pixel_rows = torch.arange(1, 2 * H, 2, device=labels.device) * rows // (2 * H)  # by each pixel's center
    pixel_columns = torch.arange(1, 2 * W, 2, device=labels.device) * columns // (2 * W)
    cells = pixel_rows[:, None] * columns + pixel_columns  # (H, W)
    bins = cells.add(labels.clamp(max=num_classes), alpha=rows * columns).flatten(1)  # ignored pixels get bin K
    counts = torch.zeros(B, (num_classes + 1) * rows * columns, device=labels.device)
    counts.scatter_add_(1, bins, counts.new_ones(()).expand_as(bins))
    return counts.view(B, -1, rows, columns)[:, :-1]
