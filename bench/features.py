"""Times each feature as users call it, beside its floor: mostly the bare encoder, on inputs of the same shapes.

    python -m bench.speed features domains/clothes subset

Scripts run in this process, and so include loading a model but not importing torch, which has a row of its own.
"""

import argparse
import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime
import torch
from PIL import Image

import data
import export
import gfss
import predict
import score
import train_base
from engine import cli, runs
from engine.labels.formats import read_split_directories
from engine.photos.formats import FORMATS
from engine.photos.objects import list_present_labels
from engine.samples import Sample
from models.segmenter.model import Segmenter
from models.vit import ViT

from . import gpu
from .timing import format_number, measure_seconds, time_interleaved, time_script

PARTS = ("calls", "commands", "bands", "export", "labels", "papers", "tuning", "ssformer")
SSFORMER_SCALE = gpu.Scale(batch=2, train=16, val=16, steps=21, burst=1)
LARGE_SIZE = (4000, 3000)
METHODS = {"--dec linear": ("paper", "match", "diam"), "--dec mask --epochs 1": ("tokens",)}  # by base model


def print_overhead_row(title: str, lower_bound_name: str, lower_bound: float, segshot: float) -> None:
    cells = [title, f"{format_number(segshot)} s", lower_bound_name, f"{format_number(lower_bound)} s"]
    print(f"| {' | '.join(cells)} | {format_number(segshot / lower_bound)}x |", flush=True)


def run_quietly(function: Callable[[], Any]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return function()


def write_label_formats(samples: list[Sample], classes: list[str], root: Path) -> list[Path]:
    """Write `samples` as a labeled directory of each format, with the masks' contours as polygons."""
    import cv2

    coco: dict[str, list[Any]] = {"images": [], "annotations": []}
    coco["categories"] = [{"id": label, "name": name} for label, name in enumerate(classes) if label]
    directories = [root / name for name in ("masks", "labelme", "COCO", "YOLO")]
    for directory in directories:
        (directory / "images").mkdir(parents=True)
    for name in ("masks/masks", "YOLO/labels"):
        (root / name).mkdir()
    (root / "masks/classes.txt").write_text("\n".join(classes), "utf-8")
    (root / "YOLO/classes.txt").write_text("\n".join(classes[1:]), "utf-8")
    for index, sample in enumerate(samples):
        labels = sample.load_labels()
        height, width = labels.shape
        polygons = [
            (label, contour[:, 0])
            for label in list_present_labels(labels, 0)
            for contour in cv2.findContours(np.uint8(labels == label), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)[0]
            if len(contour) > 4
        ]
        image = f"{index}{sample.image_path.suffix}"
        for directory in directories:
            (directory / "images" / image).write_bytes(sample.image_path.read_bytes())
        Image.fromarray(labels).save(root / f"masks/masks/{index}.png")
        shapes = [{"label": classes[label], "points": points.tolist()} for label, points in polygons]
        labelme = {"shapes": shapes, "imagePath": image, "imageWidth": width, "imageHeight": height}
        (root / f"labelme/images/{index}.json").write_text(json.dumps(labelme), "utf-8")
        lines = [" ".join(map(str, [label - 1, *(x / (width, height)).round(6).flat])) for label, x in polygons]
        (root / f"YOLO/labels/{index}.txt").write_text("\n".join(lines), "utf-8")
        coco["images"].append({"id": index, "file_name": image, "width": width, "height": height})
        for label, points in polygons:
            annotation = {"image_id": index, "category_id": label, "segmentation": [points.flatten().tolist()]}
            coco["annotations"].append(annotation)
    (root / "COCO/coco.json").write_text(json.dumps(coco), "utf-8")
    return directories


class Bench:
    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args = args
        self.directory = directory
        self.domain = args.domain.resolve()
        _, self.classes, splits, _ = read_split_directories([self.domain / "support-0", self.domain / "query"])
        self.supports, self.queries = splits
        self.model_path = directory / "model.pt"
        self.model = self.fit_model()
        self.model.save(self.model_path)

    def fit_model(self) -> Segmenter:
        model = Segmenter.load(self.args.enc)
        model.drop_base_classes(first=self.classes)
        model.add_classes(
            [x.load_image() for x in self.supports], [x.load_labels() for x in self.supports], self.classes[1:]
        )
        return model

    def bind_script(self, main: Callable[[list[str]], Any], *flags: object) -> Callable[[], Any]:
        return lambda: run_quietly(partial(main, [*map(str, flags), f"--out={tempfile.mkdtemp(dir=self.directory)}"]))

    def time_beside_encoder(self, title: str, function: Callable[[], object], rounds: int = 0, count: int = 1) -> None:
        """Print the times divided by `count`. With `rounds` 0, each side runs once."""
        passes = []
        intermediate = ViT.forward_intermediates

        def record_pass(encoder: ViT, images: torch.Tensor, *layers: Any) -> Any:
            passes.append((images.shape, encoder.pos_embed.requires_grad and torch.is_grad_enabled()))
            return intermediate(encoder, images, *layers)

        def run_encoder() -> None:
            for shape, has_backward_pass in passes:
                self.model.encoder.requires_grad_(has_backward_pass)
                [features] = self.model.encode(torch.ones(shape, device=self.model.device))
                if has_backward_pass:
                    features.sum().backward()
            self.model.encoder.requires_grad_(False)

        with patch.object(ViT, "forward_intermediates", record_pass):
            segshot = measure_seconds(function)
        lower_bound, segshot = (
            time_interleaved(run_encoder, function, rounds=rounds)
            if rounds
            else (measure_seconds(run_encoder), segshot)
        )
        print_overhead_row(title, "The encoder", lower_bound / count, segshot / count)

    def time_calls(self) -> None:
        model = self.model
        images = [sample.load_image() for sample in self.queries[:5]]
        large = [images[0].resize(LARGE_SIZE)]
        time_call = partial(self.time_beside_encoder, rounds=self.args.rounds)
        time_call("`predict`, an image", lambda: [*map(model.predict, images)], count=len(images))
        time_call("`predict_many`, an image", lambda: [*model.predict_many(images)], count=len(images))
        time_call("`probabilities`, an image", lambda: [*map(model.probabilities, images)], count=len(images))
        time_call(f"`predict`, {LARGE_SIZE[0]}x{LARGE_SIZE[1]} px", lambda: [*map(model.predict, large)])
        self.time_beside_encoder(f"`load` and `add_classes`, {len(self.supports)} images", self.fit_model)

    def time_commands(self) -> None:
        images = [sample.image_path for sample in self.queries]
        [importing] = time_interleaved(partial(subprocess.run, [sys.executable, "-c", "import torch"]), rounds=1)
        process_seconds, _ = time_script(
            ["predict.py", str(images[0]), f"--ckpt={self.model_path}"], str(self.directory)
        )
        print_overhead_row("`predict.py`, 1 image, as a process", "Importing torch", importing, process_seconds)
        flags = [*images, f"--ckpt={self.model_path}"]
        self.time_beside_encoder(f"`predict.py`, {len(images)} images", self.bind_script(predict.main, *flags))
        for name in FORMATS:
            self.time_beside_encoder(
                f"The same, `--format {name}`", self.bind_script(predict.main, *flags, "--format", name)
            )
        large = [self.directory / f"{index}.jpg" for index in range(4)]
        for sample, path in zip(self.queries, large):
            sample.load_image().resize(LARGE_SIZE).save(path)
        title = f"`predict.py`, {len(large)} images of {LARGE_SIZE[0]}x{LARGE_SIZE[1]} px"
        self.time_beside_encoder(title, self.bind_script(predict.main, *large, flags[-1]))
        objects = self.bind_script(predict.main, *large, flags[-1], "--format=objects")
        self.time_beside_encoder("The same, `--format objects`", objects)
        scoring = self.bind_script(score.main, self.domain / "query", flags[-1])
        self.time_beside_encoder(f"`score.py`, {len(images)} images", scoring)

    def time_bands(self) -> None:
        """The same images as six-band TIFFs, whose further bands are the squares of the colors."""
        import tifffile

        def write_tiff(sample: Sample, directory: Path) -> None:
            colors = np.array(sample.load_image(), np.uint16)
            directory.mkdir(parents=True, exist_ok=True)
            path = directory / f"{sample.image_path.stem}.tif"
            tifffile.imwrite(path, np.dstack([colors, colors**2]), photometric="minisblack", planarconfig="contig")

        supports = self.directory / "band-supports"
        queries = self.directory / "band-queries"
        shutil.copytree(self.domain / "support-0/masks", supports / "masks")
        (supports / "classes.txt").write_text("\n".join(self.classes), "utf-8")
        for sample in self.supports:
            write_tiff(sample, supports / "images")
        for sample in self.queries:
            write_tiff(sample, queries)
        flags = [queries, f"--support={supports}", "--only-new", f"--enc={self.args.enc}"]
        title = f"`predict.py --support`, {len(self.supports)} and {len(self.queries)} images of six bands"
        self.time_beside_encoder(title, self.bind_script(predict.main, *flags))

    def time_export(self) -> None:
        image = self.queries[0].load_image()
        flags = [
            f"--ckpt={self.model_path}",
            "--shape",
            image.height,
            image.width,
            f"--out={self.directory / 'a.onnx'}",
        ]
        model = Segmenter.load(self.model_path, device="cpu", precision="fp32")
        segshot = measure_seconds(partial(run_quietly, partial(export.main, [*map(str, flags)])))
        example = (model.preprocess(image).repeat(export.EXAMPLE_BATCH, 1, 1, 1),)
        settings: dict[str, Any] = {"dynamic_shapes": ({0: torch.export.Dim("batch")},), "optimize": False}
        bare = measure_seconds(partial(torch.onnx.export, model.encoder, example, verbose=False, **settings))
        print_overhead_row("`export.py`", "Exporting the encoder", bare, segshot)
        session = onnxruntime.InferenceSession(self.directory / "a.onnx")
        runtime = partial(session.run, None, {"image": np.array(image)[None]})
        times = time_interleaved(partial(model.predict, image), runtime, rounds=self.args.rounds)
        print_overhead_row("The exported file in ONNX Runtime, an image", "`predict` in fp32", *times)

    def time_labels(self) -> None:
        dataset = run_quietly(partial(data.read_dataset, "voc", self.args.voc))
        directories = write_label_formats(dataset.train + dataset.val, dataset.classes, self.directory / "labelled")
        masks = list(directories[0].glob("masks/*"))

        def read(directory: Path) -> None:
            for sample in read_split_directories([directory]).samples[0]:
                sample.load_labels()

        def decode() -> None:
            for mask in masks:
                np.array(Image.open(mask))

        lower_bound, *times = time_interleaved(
            decode, *(partial(read, x) for x in directories), rounds=self.args.rounds
        )
        for directory, segshot in zip(directories, times):
            print_overhead_row(
                f"Reading {len(masks)} images' labels: {directory.name}", "Decoding them as PNG", lower_bound, segshot
            )

    def time_papers(self) -> None:
        """Each has an empty cache."""
        for base, methods in METHODS.items():
            out = Path(tempfile.mkdtemp(dir=self.directory))
            flags = [f"--root={self.args.voc}", f"--enc={self.args.enc}", f"--cache={out}-cache", f"--out={out}"]
            training = partial(run_quietly, partial(train_base.main, [*flags, "--recipe=fast", *base.split()]))
            self.time_beside_encoder(f"`train_base.py --recipe fast {base}`", training)
            for method in methods:
                flags = [f"--ckpt={out / 'best.pt'}", "--runs=1", f"--method={method}", f"--cache={out}-{method}"]
                self.time_beside_encoder(f"`gfss.py --runs 1 --method {method}`", self.bind_script(gfss.main, *flags))

    def time_tuning(self) -> None:
        """The floor is the encoder's forward passes, and its backward passes where it had gradients."""
        flags = [f"--root={self.args.voc}", f"--enc={self.args.enc}", "--recipe=fast", "--epochs=1", "--no-matcher"]
        training = self.bind_script(train_base.main, *flags, "--encoder-lr=1e-5", f"--cache={self.directory / 'cache'}")
        self.time_beside_encoder("`train_base.py --encoder-lr 1e-5 --epochs 1`", training)

    def time_ssformer(self) -> None:
        bench = gpu.Bench(SSFORMER_SCALE, None, self.directory)
        run_quietly(bench.time_ssformer_step)
        print_overhead_row(
            "`ssformer_train.py`, a step on 2 crops",
            "The bare step",
            bench.ssformer_seconds,
            bench.measure_script_step(),
        )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", type=Path, help="one of bench.domains's")
    parser.add_argument("voc", type=cli.parse_path, help="VOC's directory")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--enc", choices=("dinov2-s", "dinov2"), default="dinov2-s")
    parser.add_argument("--rounds", type=cli.parse_positive_int, default=5)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(args, Path(directory))
        print(f"{args.enc}, {len(bench.classes) - 1} added classes, on {runs.describe_hardware(bench.model)}")
        print("\n| Work | Time | Lower bound | Its time | Ratio |\n|---|---|---|---|---|")
        for part in args.parts:
            getattr(bench, f"time_{part}")()
