"""SSformer's test modes: the whole image, a sliding window, or several scales with flips.

Each maps one image (1, 3, H, W), at each of the mode's scales, to scores (1, K, h, w). Call it under autocast.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from models.segmenter.network import EncoderDecoder


def upsample(logits: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(logits.float(), like.shape[-2:], mode="bilinear")


def predict_whole(model: EncoderDecoder, images: list[Tensor]) -> Tensor:
    return model(images[0])


def list_window_starts(side: int, crop_size: int) -> list[int]:
    last_start = max(0, side - crop_size)
    return [*range(0, last_start, max(1, 2 * crop_size // 3)), last_start]


def predict_sliding(model: EncoderDecoder, images: list[Tensor]) -> Tensor:
    """Average the logits of windows of the training crop's size, which overlap by a third."""
    image = images[0]
    crop_size = model.crop or model.size
    H, W = image.shape[2:]
    total = image.new_zeros(1, len(model.classes), H, W)
    coverage = image.new_zeros(H, W)
    for top, left in product(list_window_starts(H, crop_size), list_window_starts(W, crop_size)):
        window = (..., slice(top, top + crop_size), slice(left, left + crop_size))
        total[window] += upsample(model(image[window]), image[window])
        coverage[window] += 1
    return total.div_(coverage)


def predict_multiscale(model: EncoderDecoder, images: list[Tensor]) -> Tensor:
    """Sum the probabilities of each scale and of its horizontal flip, at the first scale's size."""
    total = images[0].new_zeros(1, len(model.classes), *images[0].shape[2:])
    for image in images:
        total += upsample(model(image), total).softmax(1)
        total += upsample(model(image.flip(3)).flip(3), total).softmax(1)
    return total


class Mode(NamedTuple):
    predict: Callable[[EncoderDecoder, list[Tensor]], Tensor]
    scales: tuple[float, ...] = (1.0,)


MODES = {
    "whole": Mode(predict_whole),
    "slide": Mode(predict_sliding),
    "multi": Mode(predict_multiscale, (1.0, 0.5, 0.75, 1.25, 1.5, 1.75)),
}
