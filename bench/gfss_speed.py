"""Times the few-shot pipeline beside the plain baseline, and prints a table.

    python -m bench.speed gfss --ckpt runs/dinov2-linear-voc-fold0/best.pt

The checkpoint gives the encoder, size, dataset and fold. Long work is timed in part and scaled, as the rows say.
"""

import argparse
import copy
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import data
import gfss
from engine import cli, runs
from engine.cache import cache_features
from engine.checks import check_masks
from engine.fewshot import match, tokens
from engine.fewshot.adaptation import load_supports
from engine.fewshot.protocol import EpisodeId, Task
from engine.files import read_json
from engine.samples import Sample
from gfss import LR, STEPS
from models.segmenter.class_groups import NovelClassGroup
from models.segmenter.files import InputError
from models.segmenter.masks import build_label_lookup_table
from models.segmenter.model import Segmenter
from models.segmenter.network import DECODERS, select_device, select_precision

from . import plain
from .timing import measure_peak_memory, measure_seconds, print_header, print_row, time_interleaved, time_script

EPOCHS = 100
BATCH = 8
FIRST_EPISODE = EpisodeId(0, 0)
PARTS = ("encoding", "match", "linear", "mask", "training")


def select_representatives(samples: list[Sample], count: int) -> list[Sample]:
    """Return `count` samples that are evenly spaced in the order of their aspect ratios."""
    ordered = sorted(samples, key=lambda sample: min(sample.size) / max(sample.size))
    return [ordered[(2 * i + 1) * len(ordered) // (2 * count)] for i in range(count)]


class Bench:
    def __init__(self, args: argparse.Namespace, precision: str) -> None:
        self.args = args
        self.model = Segmenter.load(args.ckpt, device=args.device, precision=precision)
        source = self.model.trained_on
        self.dataset = data.read_dataset(source["data"], source["root"], val_list=source["val_list"])
        self.base, self.novel = data.split_classes(self.dataset, source["fold"], source["novel"])
        self.pixel_counts = check_masks(self.dataset.val, self.dataset.classes).class_pixel_counts
        self.plain_encoder = plain.build_timm_encoder(self.model.enc, self.model.size, fused=False).to(
            self.model.device
        )

    def build_dataset(self, samples: list[Sample]) -> data.SegmentationDataset:
        dataset = data.select_classes(self.dataset, samples, self.base + self.novel, size=None)
        return replace(dataset, resizer=self.model.get_resizer(), resize_labels=False)

    def build_task(self, shots: int) -> Task:
        pools = data.build_support_pools(self.dataset, self.pixel_counts, self.novel, shots)
        episodes = data.sample_episodes(self.dataset, pools, shots, query_count=None, seed=0, run=0)
        val_set = cache_features(self.model, self.build_dataset(self.dataset.val), self.args.cache)
        return Task(self.model, val_set, [episodes], self.novel, Path())

    def run(self, script: str, flags: list[str], directory: str) -> None:
        model = self.model
        flags = [*flags, "--device", str(model.device), "--precision", model.precision]
        flags += ["--weights", model.weights] if model.weights else []
        time_script([script, *flags], directory)

    def load_squares(self, samples: list[Sample], lookup_tables: list[Any]) -> list[torch.Tensor]:
        pairs = [
            plain.load_padded_square(sample, lookup_table, self.model.size)
            for sample, lookup_table in zip(samples, lookup_tables)
        ]
        return [torch.stack(column).to(self.model.device) for column in zip(*pairs)]

    def use_decoder(self, name: str) -> None:
        model = self.model
        model.dec = name
        model.decoder = DECODERS[name].build(model.encoder.channels, len(self.base)).to(model.device).eval()
        model.freeze(model.decoder)

    @torch.no_grad()
    def time_encoding(self) -> None:
        model = self.model
        samples = select_representatives(self.dataset.val, BATCH)
        lookup_table = build_label_lookup_table(self.base)
        peer = plain.build_timm_encoder(model.enc, model.size, fused=True).to(model.device)

        def fill_cache() -> None:
            with tempfile.TemporaryDirectory() as cache:
                cache_features(model, self.build_dataset(samples), cache)

        def encode_squares() -> None:
            plain.encode(peer, self.load_squares(samples, [lookup_table] * BATCH)[0])

        baseline, segshot = time_interleaved(encode_squares, fill_cache, rounds=1)
        print_row(
            "Encoding an image into the cache, against timm in fp32 on a padded square",
            baseline / BATCH,
            segshot / BATCH,
        )
        images = model.preprocess(samples[BATCH // 2].load_image()).repeat(BATCH, 1, 1, 1)
        peer = plain.build_timm_encoder(model.enc, tuple(images.shape[2:]), fused=True).to(model.device, model.dtype)
        functions = partial(plain.encode, peer, images.to(model.dtype)), partial(model.encode, images)
        baseline, segshot = time_interleaved(*functions, rounds=2)
        print_row("Encoding an image, against timm at equal precision and shape", baseline / BATCH, segshot / BATCH)

    def build_adaptations(self, shots: int) -> tuple[Callable[[], Callable[[], None]], Callable[[int], object]]:
        """The baseline's step, once set up, and ours for a number of steps. Both start from encoded supports."""
        model = self.model
        num_base = len(self.base)
        task = self.build_task(shots)
        supports = task.supports(FIRST_EPISODE)

        def baseline() -> Callable[[], None]:
            images, labels = self.load_squares(
                [x.sample for x in supports], [x.build_lookup_table(self.novel) for x in supports]
            )
            labels[(labels > 0) & (labels <= len(self.novel))] += num_base - 1
            grid = model.size // model.stride
            features = images.new_empty(len(images), grid, grid, model.encoder.channels[-1]).normal_()
            decoder = plain.build_plain_decoder(model.decoder, len(self.novel)).train()
            return plain.build_adaptation_step(decoder, features.permute(0, 3, 1, 2), labels, num_base, LR)

        def segshot(steps: int) -> object:
            return gfss.adapt(model, load_supports(task, [FIRST_EPISODE]), LR, steps)

        return baseline, segshot

    def time_match(self) -> None:
        model = self.model
        if not model.matcher:
            raise InputError(f"{self.args.ckpt} has no matcher. Omit match from --parts.")
        image = select_representatives(self.dataset.val, 1)[0].load_image()
        pixels = model.preprocess(image)
        maps = model.encode(pixels)
        novel_labels = list(range(len(self.base), len(self.base + self.novel)))
        for shots, rounds in ((1, 5), (5, 1)):
            build_bank = partial(match.build_bank, self.build_task(shots), FIRST_EPISODE)
            [total] = time_interleaved(build_bank, rounds=rounds)
            print(f"| `match`, another method, {shots}-shot | | {total:.3g} s | |", flush=True)
            added = copy.copy(model)
            added._modules = model._modules | {
                "added": nn.ModuleList([NovelClassGroup([], novel_labels, build_bank())])
            }
            encoder = time_interleaved(partial(model.encode, pixels), rounds=3)[0]
            with patch.object(Segmenter, "encode", lambda *_: maps):
                before, after = time_interleaved(
                    partial(model.predict, image), partial(added.predict, image), rounds=15
                )
            print_row(
                f"A query's encoder, against the time that `match` adds to it, {shots}-shot", encoder, after - before
            )

    def time_linear(self) -> None:
        self.use_decoder("linear")
        one_shot = 0.0
        for shots, rounds in ((1, 5), (5, 2)):
            baseline, segshot = self.build_adaptations(shots)
            step, total = time_interleaved(baseline(), partial(segshot, STEPS), rounds=rounds)
            print_row(f"Linear adaptation, {shots}-shot (baseline scaled from {rounds} steps)", STEPS * step, total)
            one_shot = one_shot or STEPS * step
        memory = (
            measure_peak_memory(function, self.model.device) for function in (lambda: baseline()(), partial(segshot, 3))
        )
        print_row("Peak memory of that, above the loaded model", next(memory), next(memory), "GB")
        with tempfile.TemporaryDirectory() as out:
            flags = ["--method=paper", f"--ckpt={self.args.ckpt}", f"--cache={self.args.cache}", f"--out={out}"]
            total = measure_seconds(partial(self.run, "gfss.py", flags, out))
            sets = sum(map(len, read_json(Path(out, "results.json"))["supports"]))
        needed = 5 * math.ceil(len(self.dataset.val) / 100)
        print_row(
            f"All of `gfss.py --method paper`, warm cache ({sets} sets), against {needed} baseline adaptations",
            needed * one_shot,
            total,
        )

    def time_mask(self) -> None:
        self.use_decoder("mask")
        baseline, segshot = self.build_adaptations(1)
        step, one, three = time_interleaved(baseline(), partial(segshot, 1), partial(segshot, 3), rounds=1)
        total = one + (STEPS - 1) * (three - one) / 2
        print_row("Mask Transformer adaptation by `paper`, 1-shot (both scaled from a few steps)", STEPS * step, total)
        supports = load_supports(self.build_task(1), [FIRST_EPISODE])
        total = measure_seconds(partial(tokens.adapt, self.model, supports, tokens.LR, tokens.STEPS))
        print_row("`tokens`, another method, in full", STEPS * step, total)

    def time_training(self) -> None:
        """train_base.py runs on a few images, from a cold cache. Both sides are scaled by images and epochs."""
        model = self.model
        dataset = self.dataset
        subsets = {
            "train": select_representatives(dataset.train, 2 * BATCH),
            "val": select_representatives(dataset.val, 2 * BATCH),
        }
        scale = (len(dataset.train) + len(dataset.val)) / (4 * BATCH)
        images, labels = self.load_squares(subsets["train"][::2], [build_label_lookup_table(self.base)] * BATCH)
        encoded: list[torch.Tensor] = []
        encoder = measure_seconds(lambda: encoded.append(plain.encode(self.plain_encoder, images)))
        with tempfile.TemporaryDirectory() as scratch:
            for split, samples in subsets.items():
                Path(scratch, split).write_text("\n".join(sample.id for sample in samples))
            flags = ["--enc", model.enc, "--size", str(model.size), "--root", model.trained_on["root"]]
            flags += ["--fold", model.trained_on["fold"], "--train-list", "train", "--val-list", "val"]
            cold = 0.0
            for name, title, epochs in (("linear", "linear", 10), ("mask", "Mask Transformer", 1)):
                self.run(
                    "train_base.py",
                    [*flags, "--dec", name, "--epochs", str(epochs), "--no-matcher", "--out", name],
                    scratch,
                )
                timings = read_json(Path(scratch, name, "results.json"))["timings"]["seconds"]
                cold = cold or timings["setup_and_encoding"]  # the second decoder finds the first one's cache
                self.use_decoder(name)
                decoder = plain.build_plain_decoder(model.decoder)
                optimizer = torch.optim.SGD(decoder.parameters(), 2.5e-4, momentum=0.9, weight_decay=1e-4)
                step = measure_seconds(partial(plain.run_training_step, decoder, optimizer, encoded[0], labels))
                check = measure_seconds(partial(plain.run_validation_step, decoder, encoded[0], labels))
                epoch = (len(dataset.train) * (encoder + step) + len(dataset.val) * (encoder + check)) / BATCH
                segshot = scale * (cold + EPOCHS * timings["training"] / epochs)
                print_row(
                    f"{EPOCHS} epochs with validation, cold cache, {title} (both scaled)", EPOCHS * epoch, segshot
                )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ckpt", type=cli.parse_path, help="a ViT + linear checkpoint on VOC; default: the latest")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cache", type=cli.parse_path, default="cache")
    parser.add_argument("--device")


def run(args: argparse.Namespace) -> None:
    args.ckpt = args.ckpt or runs.read_latest_checkpoint()
    # The baseline is fp32, so the table for fp32 is the one at equal precision.
    for precision in dict.fromkeys([select_precision(select_device(args.device)), "fp32"]):
        bench = Bench(args, precision)
        print(f"\n{bench.model.enc} at {bench.model.size} px on {runs.describe_hardware(bench.model)}")
        print_header("Baseline")
        for part in args.parts:
            getattr(bench, f"time_{part}")()
