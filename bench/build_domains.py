"""Builds the five domains and the nuclei from their public repositories, as bench.domains and score.py read them.

    python -m bench.build_domains sources/ data/

It clones into sources/ what is not there. domain_draws.json has each repository's commit, and each draw's images.
The images keep their authors' terms, which docs/results.md lists.
"""

import argparse
import io
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import loadmat

from engine import cli
from engine.files import read_json
from models.segmenter.masks import IGNORE_INDEX

from .scribbles import draw_initial_scribbles

DRAWS = Path(__file__).with_name("domain_draws.json")
JPEG_QUALITY = 90  # for images that are in another format
AERIAL_COLORS = [(60, 16, 152), (132, 41, 246), (110, 193, 228), (254, 221, 58), (226, 169, 41)]  # of labels 1 to 5
CLOTHES_TAGS = [  # of each label; the other tags are ignored
    "null",
    "skin",
    "hair",
    "blouse bodysuit bra hoodie jumper shirt sweater sweatshirt t-shirt top vest",
    "blazer cape cardigan coat jacket suit",
    "jeans leggings pants shorts skirt stockings tights panties",
    "dress romper",
    "boots clogs flats heels loafers pumps sandals shoes sneakers wedges",
    "bag purse wallet",
]
Labeled = tuple[Path, np.ndarray]  # an image's file, and its labels or instance ids (H, W)


def read_rgb(path: Path) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB"))


def read_aerial(root: Path, name: str) -> Labeled:
    tile, part = name.split("_")
    directory = root / "Semantic segmentation dataset" / f"Tile {tile}"
    colors = read_rgb(directory / "masks" / f"image_part_00{part}.png")
    labels = np.select([(colors == color).all(2) for color in AERIAL_COLORS], range(1, 6), IGNORE_INDEX)
    return directory / "images" / f"image_part_00{part}.jpg", labels


def read_blood_cells(root: Path, name: str) -> Labeled:
    levels = read_rgb(root / "Dataset 2" / f"{name}.png")[..., 0]  # 0, 128 and 255
    return root / "Dataset 2" / f"{name}.bmp", np.rint(levels / 127.5)


def read_clothes(root: Path, name: str) -> Labeled:
    labels_by_tag = {tag: label for label, tags in enumerate(CLOTHES_TAGS) for tag in tags.split()}
    tags = [str(tag[0]) for tag in loadmat(root / "label_list.mat")["label_list"][0]]
    lookup_table = np.array([labels_by_tag.get(tag, IGNORE_INDEX) for tag in tags])
    tag_indices = loadmat(root / "annotations" / "pixel-level" / f"{name}.mat")["groundtruth"]
    return root / "photos" / f"{name}.jpg", lookup_table[tag_indices]


def read_crop_weed(root: Path, name: str) -> Labeled:
    colors = read_rgb(root / "annotations" / f"{name}_annotation.png")
    return root / "images" / f"{name}_image.png", np.select([colors[..., 1] > 127, colors[..., 0] > 127], [1, 2])


def read_road_cracks(root: Path, name: str) -> Labeled:
    values = loadmat(root / "groundTruth" / f"{name}.mat")["groundTruth"]["Segmentation"][0, 0]
    return root / "image" / f"{name}.jpg", values == 2


def read_nuclei(root: Path, name: str) -> Labeled:
    [directory] = root.glob(f"stage1_train/{name}*")
    masks = np.stack([read_rgb(path)[..., 0] > 0 for path in sorted(directory.glob("masks/*.png"))])
    instance_ids = (masks * np.arange(1, len(masks) + 1)[:, None, None]).max(0)
    return directory / "images" / f"{directory.name}.png", instance_ids


READERS = {
    "aerial": read_aerial,
    "blood_cells": read_blood_cells,
    "clothes": read_clothes,
    "crop_weed": read_crop_weed,
    "road_cracks": read_road_cracks,
    "nuclei": read_nuclei,
}


def encode_jpeg(path: Path) -> bytes:
    if path.suffix == ".jpg":
        return path.read_bytes()
    buffer = io.BytesIO()
    Image.open(path).convert("RGB").save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def write_directory(directory: Path, samples: dict[str, Labeled]) -> None:
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    for name, (image_path, labels) in samples.items():
        (directory / "images" / f"{name}.jpg").write_bytes(encode_jpeg(image_path))
        dtype = np.uint8 if labels.max() <= IGNORE_INDEX else np.uint16
        Image.fromarray(labels.astype(dtype)).save(directory / "masks" / f"{name}.png")


def write_sparse_supports(root: Path, draw: str, samples: dict[str, Labeled]) -> None:
    """Write one-`draw`, the support with the most classes, and strokes-`draw`, with scribbles on every support."""
    richest = max(samples, key=lambda name: len(np.setdiff1d(samples[name][1], [0, IGNORE_INDEX])))
    write_directory(root / f"one-{draw}", {richest: samples[richest]})
    rng = np.random.default_rng(0)
    scribbled = {name: (path, draw_initial_scribbles(x.astype(np.uint8), rng)) for name, (path, x) in samples.items()}
    write_directory(root / f"strokes-{draw}", scribbled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path, help="a directory for the cloned repositories")
    parser.add_argument("out", type=Path, help="gets domains/ and nuclei/")
    args = parser.parse_args()
    for name, source in read_json(DRAWS).items():
        clone = args.sources / name
        if not clone.exists():
            subprocess.run(["git", "clone", f"https://github.com/{source['repository']}", clone], check=True)
            subprocess.run(["git", "-C", clone, "checkout", "--quiet", source["commit"]], check=True)
        root = args.out / name if name == "nuclei" else args.out / "domains" / name
        for split, image_names in source["splits"].items():
            samples = {image_name: READERS[name](clone, image_name) for image_name in image_names.split()}
            write_directory(root / split, samples)
            if split != "query" and name != "nuclei":
                write_sparse_supports(root, split.removeprefix("support-"), samples)
        (root / "classes.txt").write_text("\n".join(source["classes"].split()) + "\n", "utf-8")
        print(f"Wrote {root}")


if __name__ == "__main__":
    cli.run_main(main)
