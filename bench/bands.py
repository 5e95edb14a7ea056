"""What further bands gain on satellite images, and what bands of noise cost, from five support images.

    python -m bench.bands satellite The-Eye-in-the-Sky-dataset/
    python -m bench.bands noise domains/

The first directory holds sat/N.tif and gt/N.tif for N from 1 to 14. The second is that of bench.domains.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from engine import cli, runs
from engine.labels.formats import read_split_directories
from engine.metric import compute_mean
from models.segmenter import checkpoint
from models.segmenter.images import read_image
from models.segmenter.inputs import convert_to_image
from models.segmenter.model import Segmenter

from .baselines import BASELINES
from .domains import cache_encoder_outputs, compute_ious, replace_classes

SUPPORT_COUNT = 5
NOISE_BAND_COUNT = 3
SATELLITE_COLORS = {
    "background": (255, 255, 255), "road": (0, 0, 0), "building": (100, 100, 100), "tree": (0, 125, 0),
    "grass": (0, 255, 0), "soil": (150, 80, 0), "water": (0, 0, 150), "railway": (255, 255, 0), "pool": (150, 150, 255),
}  # fmt: skip
Pairs = list[tuple[Image.Image, np.ndarray]]  # the supports, and then the queries


def score_method(model: Segmenter, pairs: Pairs, classes: list[str], method: str = "default") -> float:
    images, masks = map(list, zip(*pairs[:SUPPORT_COUNT]))
    predict: Callable = model.predict
    del model.added[:]
    if method == "default":
        replace_classes(model, images, masks, classes, forecast=False)
    else:
        fit, settings = BASELINES[method]
        predict = fit(model, images, masks, len(classes), settings[0])
    predictions = [np.array(predict(image)) for image, _ in pairs[SUPPORT_COUNT:]]
    return compute_mean(compute_ious([mask for _, mask in pairs[SUPPORT_COUNT:]], predictions, len(classes)))


def read_satellite_pair(root: Path, name: str) -> tuple[Image.Image, np.ndarray]:
    colors = np.array(read_image(root / "gt" / name))
    labels = np.stack([(colors == color).all(2) for color in SATELLITE_COLORS.values()]).argmax(0)
    return read_image(root / "sat" / name), labels.astype(np.uint8)


def compare_on_satellite(model: Segmenter, root: Path) -> None:
    names = sorted((path.name for path in (root / "sat").glob("*.tif")), key=lambda name: int(Path(name).stem))
    pairs = [read_satellite_pair(root, name) for name in names]
    rgb_pairs = [(Image.fromarray(np.array(image)), mask) for image, mask in pairs]
    print("\n| Method | Bands | mIoU |\n|---|---|---|")
    for method, bands, inputs in (("default", "all", pairs), ("default", "three", rgb_pairs), ("forest", "all", pairs)):
        print(f"| {method} | {bands} | {score_method(model, inputs, list(SATELLITE_COLORS), method):.1f} |", flush=True)


def compare_with_noise(model: Segmenter, root: Path) -> None:
    rng = np.random.default_rng(0)

    def append_noise(image: Image.Image) -> Image.Image:
        noise = rng.integers(256, size=(image.height, image.width, NOISE_BAND_COUNT), dtype=np.uint8)
        return convert_to_image(np.concatenate([image, noise], 2))

    print("\n| Domain | RGB | With noise |\n|---|---|---|")
    rows = []
    for domain in sorted(path.parent for path in root.glob("*/query")):
        _, classes, (supports, queries), _ = read_split_directories([domain / "support-0", domain / "query"])
        pairs = [(sample.load_image(), sample.load_labels()) for sample in (*supports, *queries)]
        noisy_pairs = [(append_noise(image), mask) for image, mask in pairs]
        rows.append([score_method(model, inputs, classes) for inputs in (pairs, noisy_pairs)])
        print(f"| {domain.name} | {rows[-1][0]:.1f} | {rows[-1][1]:.1f} |", flush=True)
    print(f"| Mean | {' | '.join(f'{fmean(column):.1f}' for column in zip(*rows))} |")


def main() -> None:
    comparisons = {"satellite": compare_on_satellite, "noise": compare_with_noise}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("root", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("cache"))
    args = parser.parse_args()
    model = Segmenter.load(checkpoint.SHIPPED_MODELS["dinov2-s"])
    cache_encoder_outputs(model, args.cache / "domains")
    print(runs.describe_hardware(model))
    comparisons[args.comparison](model, args.root)


if __name__ == "__main__":
    cli.run_main(main)
