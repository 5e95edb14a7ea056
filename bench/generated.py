"""The GPU benchmark's generated inputs: JPEGs in VOC's sizes, and random weights."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import data
from engine import demo
from models.matcher import Matcher
from models.segmenter.files import CORES, prefetch
from models.segmenter.masks import build_palette_image, resize_mask
from models.segmenter.model import Segmenter
from models.segmenter.network import ENCODERS

# Most of VOC's images have one of the first sizes, and a quarter have one of many others.
COMMON_SIZES = [(500, 375)] * 5 + [(500, 333), (375, 500), (333, 500), (500, 334)]
NOISE_STD = 12  # of 255; it makes the files as large as real ones, and as slow to decode
NOVEL = data.PASCAL_5I[0]


def generate_sample(index: int) -> tuple[Image.Image, np.ndarray]:
    rng = np.random.default_rng(index)
    size = COMMON_SIZES[rng.integers(len(COMMON_SIZES))] if index % 4 else (500, int(rng.integers(280, 480)))
    image, mask = demo.generate_scene(rng, first_label=1 + index % len(demo.SHAPES))
    pixels = np.array(image.resize(size)) + NOISE_STD * rng.standard_normal((size[1], size[0], 3), np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), resize_mask(mask, size)


def write_voc(root: Path, train: int, val: int) -> Path:
    def write_sample(index: int) -> str:
        image, mask = generate_sample(index)
        image.save(root / "JPEGImages" / f"{index}.jpg", quality=90)
        build_palette_image(mask).save(root / "SegmentationClass" / f"{index}.png")
        return str(index)

    for directory in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / directory).mkdir(parents=True)
    names = list(prefetch(write_sample, range(train + val), CORES))
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join(names[:train]), "utf-8")
    (root / "ImageSets/Segmentation/val.txt").write_text("\n".join(names[train:]), "utf-8")
    return root


def link_images(voc: Path, directory: Path, count: int) -> Path:
    paths = sorted(voc.glob("JPEGImages/*"))
    directory.mkdir()
    for index in range(count):
        os.symlink(paths[index % len(paths)], directory / f"{index}.jpg")
    return directory


def write_random_weights(enc: str, directory: Path) -> Path:
    file = directory / f"{enc}.safetensors"
    if not file.exists():
        save_file({name: x.contiguous() for name, x in ENCODERS[enc].untrained(enc).state_dict().items()}, file)
    return file


def write_base_checkpoint(enc: str, dec: str, size: int, voc: Path, directory: Path) -> Path:
    """Write an untrained checkpoint with the metadata of train_base.py's for fold 0."""
    torch.manual_seed(0)
    classes = [name for name in data.VOC_CLASSES if name not in NOVEL]
    model = Segmenter(enc, dec, classes, size, write_random_weights(enc, directory), "cpu", "fp32")
    model.matcher = Matcher(model.encoder.channels[-1], len(classes) - 1)
    model.trained_on = {"data": "voc", "root": str(voc), "val_list": None, "fold": "0", "novel": NOVEL, "images": []}
    model.save(directory / f"{dec}.pt")
    return directory / f"{dec}.pt"
