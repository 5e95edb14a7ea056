"""The usual methods for a few labeled images: a linear probe, ilastik's forest, and Convpaint's trees.

All get images at the pixel head's size, and the same encoder. Each has a few settings, of which the first did best in
`python -m bench.domains domains/ --tune --kinds support`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor, nn

from models.pixel_head import apply_filter_bank, sample_at_pixels
from models.resnet import resnet
from models.segmenter.bands import count_bands
from models.segmenter.fitting import HEAD_ZOOM
from models.segmenter.layers import label_maps
from models.segmenter.masks import resize_mask
from models.segmenter.model import Segmenter
from models.segmenter.network import upload_images

PROBE_STEPS = 200
PROBE_STRIDE = 4  # of its loss
SIGMAS = (0.7, 1.6, 3.5, 7)
TREE_COUNT = 30
TREE_PIXELS = 10_000
TREE_STRIDE = 2  # of their predictions
PredictFunction = Callable[[Image.Image], np.ndarray]  # uint8 (H, W)


def preprocess_image(model: Segmenter, image: Image.Image) -> Tensor:
    resizer = model.get_resizer(HEAD_ZOOM)._replace(band_count=count_bands(image))
    return upload_images(np.stack([resizer.resize(image, resizer.compute_size(*image.size))]), model.device)


def fit_linear_probe(
    model: Segmenter, images: list[Image.Image], masks: list[np.ndarray], num_classes: int, lr: float
) -> PredictFunction:
    """AdamW on cross-entropy and Dice, over the last layer."""

    def encode(image: Image.Image) -> Tensor:
        return model.encode(preprocess_image(model, image))[-1].float()

    maps = list(map(encode, images))
    sizes = [
        [side // PROBE_STRIDE for side in model.get_resizer(HEAD_ZOOM).compute_size(*image.size)] for image in images
    ]
    targets = [torch.from_numpy(resize_mask(mask, (W, H))).to(model.device) for mask, (W, H) in zip(masks, sizes)]
    target = (
        torch.cat([x_target.flatten() for x_target in targets])
        == torch.arange(num_classes, device=model.device)[:, None]
    )
    is_labeled = target.any(0)
    probe = nn.Conv2d(maps[0].shape[1], num_classes, 1).to(model.device)
    optimizer = torch.optim.AdamW(probe.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, PROBE_STEPS)
    for _ in range(PROBE_STEPS):
        logits = [
            F.interpolate(probe(x), x_target.shape, mode="bilinear")[0].flatten(1) for x, x_target in zip(maps, targets)
        ]
        log_probabilities = torch.cat(logits, 1).log_softmax(0)
        probabilities = log_probabilities.exp() * is_labeled
        dice = (2 * (probabilities * target).sum(1) + 1) / ((probabilities + target).sum(1) + 1)
        (1 - dice.mean() - (log_probabilities * target).sum() / is_labeled.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return lambda image: label_maps(probe(encode(image)).detach(), image.size[::-1])[0].cpu().numpy()


def compute_filter_features(model: Segmenter, images: Tensor) -> list[Tensor]:
    return [images, *(apply_filter_bank(images, 1, sigma) for sigma in SIGMAS)]


@functools.cache
def load_resnet_stem() -> nn.Module:
    network = resnet("resnet34").eval().requires_grad_(False)
    return nn.Sequential(network.conv1, network.bn1, nn.ReLU())


def compute_deep_features(model: Segmenter, images: Tensor) -> list[Tensor]:
    return [model.encode(images)[-1].float(), load_resnet_stem().to(images.device)(images)]


def fit_forest(
    compute_features: Callable[[Segmenter, Tensor], list[Tensor]],
    model: Segmenter,
    images: list[Image.Image],
    masks: list[np.ndarray],
    num_classes: int,
    balance: float,
) -> PredictFunction:
    """A random forest on sampled pixels. With a `balance` of 1, the labels are drawn equally often."""
    rng = np.random.default_rng(0)
    pixel_counts = sum(np.bincount(mask.ravel(), minlength=256) for mask in masks)
    sampling_weights = np.clip(pixel_counts, 1, None) ** -balance * (np.arange(256) < num_classes)
    rate = TREE_PIXELS * sampling_weights / (sampling_weights @ pixel_counts)
    rows = []
    targets = []
    for image, mask in zip(images, masks):
        positions = np.flatnonzero(rng.random(mask.size) < rate[mask.ravel()])
        rows.append(
            sample_at_pixels(
                compute_features(model, preprocess_image(model, image)), torch.from_numpy(positions), mask.shape
            ).cpu()
        )
        targets.append(mask.ravel()[positions])
    forest = RandomForestClassifier(TREE_COUNT, max_depth=16, n_jobs=torch.get_num_threads(), random_state=0)
    forest.fit(torch.cat(rows), np.concatenate(targets))

    def predict(image: Image.Image) -> np.ndarray:
        inputs = preprocess_image(model, image)
        grid = [side // TREE_STRIDE for side in inputs.shape[2:]]
        maps = torch.cat([F.interpolate(x, grid, mode="bilinear") for x in compute_features(model, inputs)], 1)
        scores = torch.from_numpy(forest.predict_proba(maps[0].flatten(1).T.cpu())).T.unflatten(1, grid)
        return forest.classes_[label_maps(scores[None], image.size[::-1])[0].numpy()]

    return predict


BASELINES: dict[str, tuple[Callable[..., PredictFunction], tuple[Any, ...]]] = {
    "probe": (fit_linear_probe, (3e-3, 1e-3, 1e-2)),
    "forest": (functools.partial(fit_forest, compute_filter_features), (0.25, 0.5, 0.75)),
    "convpaint": (functools.partial(fit_forest, compute_deep_features), (0.5, 0.25, 0.75)),
}
