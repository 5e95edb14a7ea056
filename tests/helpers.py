"""Small datasets and encoders, on which a whole run takes a second."""

import csv
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from models import swin, vit
from models.segmenter.checkpoint import read_checkpoint
from models.segmenter.masks import build_palette_image

ROOT = Path(__file__).parent.parent
TINY = {
    "dinov2": vit.Size("tiny", 64, 1, grid=5),
    "dino": vit.Size("tiny-dino", 64, 1, patch=16, grid=5, layer_scale=False),
}
NORTH_UP = (0.5, 0, 400_000, 0, -0.5, 5_000_000)
TINY_SWIN = swin.Size("tiny-swin", 32, (2, 1, 2, 1))
COLORS = np.array([[r, g, b] for r in (30, 225) for g in (30, 225) for b in (30, 225)], np.uint8)


def make_synthetic_sample(i, rng, size=None):
    """Return two blocks whose colors determine their classes: one of 1 to 5, which fold 0 holds out, and 6 or 7."""
    width, height = size or [(112, 84), (84, 112), (110, 60)][i % 3]
    mask = np.zeros((height, width), np.uint8)
    top, bottom = rng.integers(0, height // 5), height - rng.integers(0, height // 5)
    mask[top:bottom, : width * 2 // 5] = 1 + i % 5
    mask[top:bottom, width * 3 // 5 :] = 6 + i % 2
    image = COLORS[mask] + rng.integers(0, 25, (height, width, 3), np.uint8)
    mask[top] = 255
    return Image.fromarray(image), mask


def write_voc(root, train=10, val=20):
    rng = np.random.default_rng(0)
    for directory in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / directory).mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        ids = [f"{split}_{i:02}" for i in range(count)]
        (root / "ImageSets/Segmentation" / f"{split}.txt").write_text("\n".join(ids) + "\n")
        for i, name in enumerate(ids):
            image, mask = make_synthetic_sample(i, rng)
            image.save(root / "JPEGImages" / f"{name}.jpg", quality=95)
            build_palette_image(mask).save(root / "SegmentationClass" / f"{name}.png")
    return root


def write_labeled_directories(root, train=6, val=10):
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        (root / split / "images").mkdir(parents=True)
        (root / split / "masks").mkdir()
        for i in range(count):
            image, mask = make_synthetic_sample(i, rng)
            image.save(root / split / "images" / f"{i}.png")
            Image.fromarray(mask).save(root / split / "masks" / f"{i}.png")
    (root / "classes.txt").write_text("\n".join(["ground", *"abcdefg"]))
    return root


def compute_iou(actual, target, label):
    actual, target = (np.array(x)[np.array(target) != 255] == label for x in (actual, target))
    return (actual & target).sum() / (actual | target).sum()


def get_losses(results):
    return [entry["loss"] for entry in results["log"]]


def save_weights(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)
    return path


def perturb_parameters(model, scale=0.05):
    """Add noise to all parameters, since zeros and ones would hide a misplaced one."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn_like(parameter)
    return model.eval()


def load_or_skip(load):
    """Offline, tests of real weights are skipped. In CI they never are."""
    try:
        return load()
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("the pretrained weights cannot be downloaded")


def have_equal_weights(first, second):
    a, b = (saved["state"] | (saved["matcher"] or {}) for saved in map(read_checkpoint, (first, second)))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def compute_relative_error(actual, expected):
    return float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())


class SimulatedCrash(BaseException):
    pass


def raise_on_call(monkeypatch, owner, name, call):
    """Make the `call`th call of `owner.name` raise SimulatedCrash. Return the list of all calls' arguments."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            raise SimulatedCrash
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def make_synthetic_supports(indices, kept):
    """Return images, and masks in which the `kept` colors are 1, 2, ... and the others background."""
    table = np.zeros(256, np.uint8)
    table[[*kept, 255]] = [*range(1, len(kept) + 1), 255]
    pairs = [make_synthetic_sample(i, np.random.default_rng(i)) for i in indices]
    return [image for image, _ in pairs], [table[mask] for _, mask in pairs]


def write_files(files, root="set"):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(path, quality=70)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root)


def encode_png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)) + chunk(b"IDAT")
    )


CITYSCAPES_IDS = np.array([7, 8, 11, 23, 26, 33, 0, 24, *[4] * 248], np.uint8)  # 0 and 4 are ignored


def write_cityscapes(root):
    rng = np.random.default_rng(0)
    for split, city in (("train", "aachen"), ("train", "ulm"), ("val", "lindau")):
        for i in range(5):
            image, mask = make_synthetic_sample(i, rng, (128, 64))
            files = {
                "leftImg8bit": image,
                "gtFine_labelIds": Image.fromarray(CITYSCAPES_IDS[mask]),
                "gtFine_color": image,
            }
            for kind, content in files.items():
                path = root / kind.split("_")[0] / split / city / f"{city}_{i:06}_000019_{kind}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                content.save(path)
    return root


def write_ade20k(root, splits=("training", "validation")):
    for split in splits:
        for directory in ("images", "annotations"):
            (root / directory / split).mkdir(parents=True)
        Image.new("RGB", (80, 70)).save(root / "images" / split / "a.jpg")
        Image.fromarray(np.resize(np.uint8([0, 1, 2, 150]), (70, 80))).save(root / "annotations" / split / "a.png")
    rows = [f"{i}\t0.01\t10\t2\tthing {i}, synonym" for i in range(1, 151)]
    (root / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    return root


def read_mask_files(out):
    return {path.relative_to(out / "masks").as_posix(): path.read_bytes() for path in out.glob("masks/**/*.png")}


def read_area_rows(out):
    return read_table(out / "areas.csv")


def read_class_names(out):
    return (out / "classes.txt").read_text("utf-8").splitlines()


def read_table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def write_geotiff(path, pixels, crs="EPSG:25832", transform=NORTH_UP, **options):
    import rasterio  # the CUDA tests need no map tools

    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, rasterio.Affine(*transform[:6]), pixels.dtype, **options
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
