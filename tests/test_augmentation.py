from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

import ssformer_train
from models.segmenter.network import MEAN, STD, Resizer


def draw_crops(pixels, labels, count, size=64, crop_size=64):
    sample = SimpleNamespace(load_image=lambda: Image.fromarray(pixels), load_labels=lambda: labels)
    dataset = ssformer_train.AugmentedDataset([sample], Resizer(size, 4 * size), crop_size)
    return [dataset[0, seed] for seed in range(count)]


def test_crops_keep_images_and_labels_aligned_and_are_padded():
    labels = np.random.default_rng(0).integers(0, 2, (4, 6), np.uint8).repeat(24, 0).repeat(24, 1)
    crops = draw_crops(np.stack([60 + 130 * labels] * 3, 2), labels, 30)
    for image, crop_labels in crops:
        assert (image.shape, image.dtype, crop_labels.dtype) == ((3, 64, 64), torch.float32, torch.int64)
        is_padding = crop_labels == 255
        assert not image[:, is_padding].any()
        values = image[0, ~is_padding]
        is_bright = values > (values.min() + values.max()) / 2
        assert (is_bright == crop_labels[~is_padding]).float().mean() > 0.97
    heights = [int((crop_labels[:, 0] != 255).sum()) for _, crop_labels in crops]
    assert 32 <= min(heights) < 48 and max(heights) == 64  # scales start at 0.5


def test_crop_depends_only_on_its_key():
    pixels = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    first, second = (draw_crops(pixels, pixels[..., 0] % 3, 2) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first[0][0], first[1][0])


def test_crops_are_retried_until_no_class_fills_them(monkeypatch):
    labels = np.zeros((200, 200), np.uint8)
    labels[:, 100:] = 1

    def measure_varied_fraction():
        crops = draw_crops(np.zeros((200, 200, 3), np.uint8), labels, 60, size=200)
        return np.mean([0.25 < crop_labels.float().mean() < 0.75 for _, crop_labels in crops])

    assert measure_varied_fraction() > 0.7
    monkeypatch.setattr(ssformer_train, "CROP_ATTEMPTS", 1)
    assert measure_varied_fraction() < 0.5


def test_jitter_moves_colors_and_never_permutes_channels():
    crops = draw_crops(np.full((8, 8, 3), (160, 60, 40), np.uint8), np.zeros((8, 8), np.uint8), 100)
    colors = torch.stack([image[:, 0, 0] for image, _ in crops]) * torch.tensor(STD) + torch.tensor(MEAN)
    assert (colors.argmax(1) == 0).all() and colors[:, 0].std() > 0.03
    assert 0.05 < (colors[:, 2] > colors[:, 1]).float().mean() < 0.4  # the hue turns half of the time
