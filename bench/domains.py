"""Accuracy from a few images of another domain: the pixel head beside --quick and three baselines.

    python -m bench.domains domains/

Each directory in domains/ holds classes.txt and labeled directories: query, and for each draw D support-D (five dense
masks), one-D (one of them) and strokes-D (scribbles on the five). `rounds` corrects the scribbles five times. The
method `warm` fits each correction from a warm start, as label.py does at first. Encoder outputs and finished scores are
kept in --cache, so a stopped run resumes, and its times mean nothing.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import spearmanr
from torch import Tensor

from engine import cli, runs
from engine.files import encode_json, image_files, read_json
from engine.labels.formats import read_split_directories
from engine.metric import ConfusionMatrix, compute_mean
from engine.photos.journal import ImageResult
from engine.photos.outputs import measure_areas
from engine.photos.review import compute_review_priority
from engine.samples import Sample
from models.segmenter import checkpoint
from models.segmenter.files import compute_digest, open_atomic
from models.segmenter.images import read_image
from models.segmenter.incremental import IncrementalFitter
from models.segmenter.model import Segmenter

from .baselines import BASELINES, PredictFunction
from .scribbles import add_corrections
from .timing import ROOT

METHODS = ("default", "quick", "warm", *BASELINES)
KINDS = ("support", "one", "strokes", "rounds")
CORRECTION_ROUNDS = 5
NEGATIVE_IMAGE_COUNT = 10


def cache_encoder_outputs(model: Segmenter, directory: Path) -> None:
    """Make the encoder keep its outputs in `directory`, since all draws and methods share the queries."""
    encoder = model.encoder
    depths = [encoder.size.depth // 2, encoder.size.depth]
    encode = encoder.forward_intermediates

    def load_or_compute(image: Tensor) -> list[Tensor]:
        file = directory / compute_digest(image.cpu().numpy(), model.encoder_id, model.precision)
        if not file.exists():
            checkpoint.write_tensors(encode(image[None], depths), file)
        return torch.load(file, model.device)

    def forward_intermediates(images: Tensor, requested_depths: list[int]) -> list[Tensor]:
        maps = dict(zip(depths, map(torch.cat, zip(*map(load_or_compute, images)))))
        return [maps[depth] for depth in requested_depths]

    encoder.forward_intermediates = forward_intermediates


def replace_classes(
    model: Segmenter, images: list[Image.Image], masks: list[np.ndarray], classes: list[str], **options: Any
) -> dict[str, float | None]:
    """Fit as `predict.py --only-new` does, without any earlier classes. Return the cross-validated IoUs."""
    del model.added[:]
    model.added_names = []
    model.drop_base_classes(first=classes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.add_classes(images, masks, classes[1:], **options)


def compute_ious(targets: list[np.ndarray], predictions: list[np.ndarray], num_classes: int) -> list[float | None]:
    """Return the IoU of each class after the background, or None for one that `targets` lack."""
    confusion = ConfusionMatrix(num_classes)
    for target, labels in zip(targets, predictions):
        confusion.add(torch.from_numpy(target), torch.from_numpy(labels))
    return [
        None if recall is None else iou for iou, recall in zip(confusion.compute_iou(), confusion.compute_recall())
    ][1:]


def run_trial(
    model: Segmenter, method: str, setting: int, kind: str, draw: Path, query: Path, negative_paths: list[Path]
) -> dict[str, Any]:
    """`draw` is the directory of dense supports, and `negative_paths` are images without any of the classes."""
    directory = draw.with_name(draw.name.replace("support", "strokes" if kind == "rounds" else kind))
    _, classes, (supports, dense_supports, queries), _ = read_split_directories([directory, draw, query])
    images = list(map(Sample.load_image, supports))
    forecast = {}
    fitter = IncrementalFitter(model)

    def fit_masks(masks: list[np.ndarray]) -> PredictFunction:
        if method in BASELINES:
            fit, settings = BASELINES[method]
            return fit(model, images, masks, len(classes), settings[setting])
        if method != "warm":
            forecast.update(replace_classes(model, images, masks, classes, quick=method == "quick"))
        elif not fitter.fitted_groups:
            fitter.fit(images, masks, classes)
        else:
            for index, (image, mask) in enumerate(zip(images, masks)):
                fitter.update(index, image, mask, classes)
        return lambda image: np.array(model.predict(image))

    masks = list(map(Sample.load_labels, supports))
    predict = fit_masks(masks)
    for _ in range(CORRECTION_ROUNDS if kind == "rounds" else 0):
        masks = [
            add_corrections(mask, dense.load_labels(), predict(image))
            for mask, dense, image in zip(masks, dense_supports, images)
        ]
        predict = fit_masks(masks)

    targets = list(map(Sample.load_labels, queries))
    result: dict[str, Any] = {}
    if method in BASELINES:
        predictions = [predict(sample.load_image()) for sample in queries]
    else:
        segmentations = list(model.segment_images(map(Sample.load_image, queries)))
        predictions = [item.labels for item in segmentations]
        priorities = [
            compute_review_priority(ImageResult(measure_areas(item), item.distance)) for item in segmentations
        ]
        image_mious = [
            compute_mean(compute_ious([target], [labels], len(classes))) for target, labels in zip(targets, predictions)
        ]
        result["review"] = float(
            np.nan_to_num(spearmanr([sorted(priorities).index(x) for x in priorities], image_mious)[0])
        )
    scores = compute_ious(targets, predictions, len(classes))
    absent = [
        (x, label) for x, target in zip(predictions, targets) for label in range(1, len(classes)) if label not in target
    ]
    return result | {
        "miou": compute_mean(scores),
        "forecast": [abs(a - b) for a, b in zip(forecast.values(), scores) if a is not None and b is not None],
        "absent": [100 * float(np.mean(labels == label)) for labels, label in absent],
        "strangers": [100 * float(np.mean(predict(read_image(file)) > 0)) for file in negative_paths],
    }


def load_or_compute(file: Path, function: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not file.exists():
        content = encode_json(function())
        with open_atomic(file) as output:
            output.write(content)
    return read_json(file)


def print_report(results: dict[tuple[str, str], dict[str, list[dict[str, Any]]]]) -> None:
    domains = list(next(iter(results.values())))
    notes = {"forecast": "Cross-validation's error", "absent": "False positives", "strangers": "In everyday images"}
    header = ["Supports", "Method", *domains, "Mean", *notes.values(), "Review order"]
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for (kind, method), by_domain in results.items():
        mious = [fmean(draw["miou"] for draw in draws) for draws in by_domain.values()]
        draws = [draw for item in by_domain.values() for draw in item]
        pooled = [[x for draw in draws for x in draw[key]] for key in notes]
        cells = [f"{x:.1f}" for x in (*mious, fmean(mious))] + [f"{fmean(item):.1f}" if item else "" for item in pooled]
        cells.append(f"{fmean(draw['review'] for draw in draws):.2f}" if "review" in draws[0] else "")
        print(f"| {kind} | {method} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("root", type=Path, help="a directory of domains, or one domain")
    add("--draws", type=cli.parse_non_negative_int, nargs="+", default=[0])
    add("--kinds", choices=KINDS, nargs="+", default=KINDS)
    add("--methods", choices=METHODS, nargs="+", default=METHODS)
    add("--tune", action="store_true", help="score draws 1 and 2 on each other, with each setting of the baselines")
    add("--everyday", type=Path, help="a directory of images without the classes, for false positives")
    add("--ckpt", type=cli.parse_path, default=str(checkpoint.SHIPPED_MODELS["dinov2-s"]), help="one over a ViT")
    add("--cache", type=Path, default=Path("cache"))
    args = parser.parse_args()

    model = Segmenter.load(args.ckpt)
    cache_encoder_outputs(model, args.cache / "domains")
    print(runs.describe_hardware(model))
    code = compute_digest(Path(args.ckpt), *sorted(ROOT.glob("models/**/*.py")))
    pairs = [(f"support-{draw}", "query") for draw in args.draws]
    if args.tune:
        pairs = [("support-1", "support-2"), ("support-2", "support-1")]
    domains = sorted(path.parent for pattern in ("query", "*/query") for path in args.root.glob(pattern))
    results: dict[tuple[str, str], dict[str, list]] = defaultdict(partial(defaultdict, list))
    for kind, method, domain, (draw, query) in product(args.kinds, args.methods, domains, pairs):
        if method == "warm" and kind != "rounds":
            continue
        negative_paths = (
            image_files(args.everyday)[:NEGATIVE_IMAGE_COUNT] if args.everyday and kind == "support" else []
        )
        settings = BASELINES[method][1] if method in BASELINES else [None]
        for index, setting in enumerate(settings if args.tune else settings[:1]):
            code_digest = (
                compute_digest(model.encoder_id, ROOT / "bench" / "baselines.py") if method in BASELINES else code
            )
            name = compute_digest(code_digest, method, setting, kind, str(domain), draw, query, len(negative_paths))
            function = partial(run_trial, model, method, index, kind, domain / draw, domain / query, negative_paths)
            result = load_or_compute(args.cache / "domains" / f"{name}.json", function)
            print(domain.name, draw, kind, method, f"{result['miou']:.1f}", flush=True)
            results[kind, f"{method} {setting}" if args.tune and setting else method][domain.name].append(result)
    print_report(results)


if __name__ == "__main__":
    cli.run_main(main)
