import numpy as np
import torch
import torch.nn.functional as F

from models.segmenter.masks import PALETTE, resize_mask


def test_palette_is_vocs():
    assert [tuple(PALETTE[3 * i : 3 * i + 3]) for i in (1, 15, 255)] == [(128, 0, 0), (192, 128, 128), (224, 224, 192)]


def test_masks_are_resized_without_a_shift():
    assert resize_mask(np.arange(9, dtype=np.uint8)[None], (3, 1)).tolist() == [[1, 4, 7]]
    mask = np.random.default_rng(0).integers(0, 20, (33, 51), np.uint8)
    expected = F.interpolate(torch.from_numpy(mask)[None, None], (21, 77), mode="nearest-exact")[0, 0]
    assert np.array_equal(resize_mask(mask, (77, 21)), expected)
