"""Everyday objects: the pixel head beside --quick, one class at a time, on VOC's training list.

    python -m bench.everyday subset/

Each class gets five images. One or three are its supports, and the others and four negatives are its queries.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

import numpy as np

import data
from engine import cli, runs
from engine.checks import check_masks
from models.segmenter.checkpoint import SHIPPED_MODELS
from models.segmenter.masks import build_label_lookup_table
from models.segmenter.model import Segmenter

from .domains import cache_encoder_outputs, compute_ious, replace_classes

IMAGES_PER_CLASS = 5
NEGATIVE_COUNT = 4
MIN_PIXELS = 4000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--ckpt", type=cli.parse_path, default=str(SHIPPED_MODELS["dinov2-s"]), help="one over a ViT")
    parser.add_argument("--cache", type=Path, default=Path("cache"))
    args = parser.parse_args()

    model = Segmenter.load(args.ckpt)
    cache_encoder_outputs(model, args.cache / "domains")
    dataset = data.read_dataset("voc", args.root)
    pixel_counts = check_masks(dataset.train, dataset.classes).class_pixel_counts
    rng = random.Random(1)
    pools = {
        label: [x for x in pixel_counts if pixel_counts[x][label] >= MIN_PIXELS]
        for label in range(1, len(dataset.classes))
    }
    positives = {
        label: rng.sample(pool, IMAGES_PER_CLASS) for label, pool in pools.items() if len(pool) >= IMAGES_PER_CLASS
    }
    used = list(dict.fromkeys(sample for group in positives.values() for sample in group))
    negatives = {
        label: rng.sample([x for x in used if not pixel_counts[x][label]], NEGATIVE_COUNT) for label in positives
    }

    print(f"{len(positives)} classes on {runs.describe_hardware(model)}")
    print("\n| Shots | Method | mIoU | False positives |\n|---|---|---|---|")
    for shots, quick in ((1, False), (1, True), (3, False), (3, True)):
        scores = []
        false_positives = []
        for label, samples in positives.items():
            images = [sample.load_image() for sample in samples + negatives[label]]
            masks = [
                build_label_lookup_table([0, label]).take(sample.load_labels()) for sample in samples + negatives[label]
            ]
            replace_classes(model, images[:shots], masks[:shots], ["background", "object"], quick=quick, forecast=False)
            predictions = [np.array(mask) for mask in model.predict_many(images[shots:])]
            scores += [iou or 0 for iou in compute_ious(masks[shots:], predictions, 2)]
            false_positives += [100 * labels.mean() for labels in predictions[-NEGATIVE_COUNT:]]
        print(
            f"| {shots} | {'quick' if quick else 'default'} | {fmean(scores):.1f} | {fmean(false_positives):.2f}% |",
            flush=True,
        )


if __name__ == "__main__":
    cli.run_main(main)
