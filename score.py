"""Score a model on labeled images: IoU, precision and recall, a confusion matrix, and figures of the worst.

python score.py checked/ --ckpt out/model.pt --out scores/
"""

import argparse
from pathlib import Path
from typing import Any

from engine import cli, runs
from engine.checks import check_masks
from engine.drawing import build_legend, encode_image
from engine.files import abbreviate_list, encode_json
from engine.labels.checksums import REVIEWED_LIST, find_reviewed, find_unreviewed
from engine.labels.formats import read_split_directories
from engine.metric import compute_mean, format_iou_table
from engine.output_directory import OutputDirectory, choose_directory
from engine.photos import flags
from engine.photos.colors import assign_class_colors
from engine.photos.objects import list_present_labels
from engine.photos.outputs import JPEG_QUALITY
from engine.photos.scoring import (
    ClassMapping,
    ScoredImage,
    draw_error_panels,
    match_classes,
    score_images,
    split_off_seen,
)
from engine.photos.tables import encode_csv
from models.segmenter.files import CORES, InputError
from models.segmenter.images import Bands, print_unused_bands
from models.segmenter.model import Segmenter

OUTPUTS = (runs.RESULTS, "confusion.csv", "worst")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("score.py", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=cli.parse_path, help="labeled images, in any format of predict.py --support")
    parser.add_argument("--out", type=cli.parse_path, help="default: a new directory under runs/")
    flags.add_checkpoint_flags(parser)
    flags.add_tile_flag(parser)
    cli.add_void_flag(parser)
    cli.add_bands_flag(parser)
    cli.add_model_flags(parser)
    return parser.parse_args(argv)


def write_worst(
    output_directory: OutputDirectory,
    worst: list[ScoredImage],
    mapping: ClassMapping,
    colors: dict[str, Any],
    bands: Bands | None,
) -> None:
    names, background, _ = mapping
    for rank, (_, sample, prediction) in enumerate(worst, 1):
        target = sample.load_labels()
        labels = {*list_present_labels(target, background), *list_present_labels(prediction, background)}
        legend = build_legend(labels, names, background)
        label_colors = assign_class_colors(labels, names, fixed_colors=colors)
        figure = draw_error_panels(sample.load_image(bands), target, prediction, background, legend, label_colors)
        content = encode_image(figure, "JPEG", quality=JPEG_QUALITY)
        output_directory.write(f"worst/{rank}-{sample.image_path.stem}.jpg", content)


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    description, classes, [samples], colors = read_split_directories([Path(args.folder)], args.void)
    if not samples:
        raise FileNotFoundError(f"there are no labeled images in {args.folder}.")
    check_masks(samples, classes)
    model = Segmenter.load(flags.select_checkpoint(args), args.weights, args.device, args.precision)
    model.bands = args.bands or model.bands
    print_unused_bands((sample.image_path for sample in samples), model.bands)
    worker_count = CORES if args.workers is None else args.workers
    mapping = match_classes(model, classes)
    predictions = find_unreviewed(samples, Path(args.folder))
    review_hint = f"To mark a correct one as reviewed, list its image's name in {REVIEWED_LIST}, beside the labels."
    if len(predictions) == len(samples):
        raise InputError(f"{args.folder} holds only unchanged predictions.\n{review_hint}")
    if predictions:
        print(f"{len(predictions)} images have an unchanged prediction, and are excluded. {review_hint}")
    unseen, seen = split_off_seen(model, [sample for sample in samples if sample not in predictions], worker_count)
    excluded = [sample.id for sample in seen]
    if not unseen:
        raise InputError(f"every image in {args.folder} was a support or a training image. Label some others.")
    if seen:
        print(f"{len(seen)} images were supports or training images, and are excluded: {abbreviate_list(excluded)}")
    print(f"Scoring {len(unseen)} images in {args.folder} ({description}) on {runs.describe_hardware(model)}")

    name = f"score-{Path(args.folder).stem}"
    directory = choose_directory(args.out, name, OUTPUTS, lambda _: "scores are never replaced")
    with OutputDirectory(directory) as output_directory:
        reviewed = find_reviewed(unseen, Path(args.folder))
        confusion, objects, worst, identical = score_images(model, unseen, mapping, args.tile, worker_count, reviewed)
        if len(identical) == len(unseen):
            raise InputError(f"{args.folder} holds only unchanged predictions.\n{review_hint}")
        if identical:
            print(f"{len(identical)} more have labels that equal the prediction, and are excluded. {review_hint}")
        predictions.update(identical)
        columns = {
            "iou": confusion.compute_iou(),
            "precision": confusion.compute_precision(),
            "recall": confusion.compute_recall(),
        }
        scores = {key: dict(zip(classes, column)) for key, column in columns.items()}
        scores |= objects.compute_metrics()
        miou = compute_mean(iou for label, iou in enumerate(columns["iou"]) if label != mapping.background)
        results = {"miou": miou, **scores, "photos": len(unseen) - len(identical), "left_out": excluded}
        results["unchecked"] = sorted(sample.id for sample in predictions)
        results["worst"] = {image.sample.id: image.miou for image in worst}
        rows = [[name, *counts] for name, counts in zip(classes, confusion.get_matrix().long().tolist())]
        output_directory.write("confusion.csv", encode_csv([["labelled / predicted", *mapping.names], *rows]))
        write_worst(output_directory, worst, mapping, model.colors | dict(colors), model.bands)
        output_directory.write(runs.RESULTS, encode_json(results))
    print(format_iou_table({"IoU": scores["iou"], "precision": scores["precision"], "recall": scores["recall"]}))
    if scores["object_f1"]:
        print(format_iou_table({"object F1": scores["object_f1"], "miscount": scores["count_error"]}))
    print(f"mIoU {miou:.1f} without background. results.json, confusion.csv and worst/ are in {output_directory.path}")
    return results


if __name__ == "__main__":
    cli.run_main(main, "Lower --workers", interrupt_hint="Nothing was written.")
