"""Times SSformer beside timm's, torchvision's and transformers' Swin, at equal precision, with random weights.

    python -m bench.speed ssformer --root datasets/ADEChallengeData2016

The images for prediction are ADE20K's validation images.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import ssformer_train
from engine import cli, runs
from engine.samples import Sample
from models import swin
from models.segmenter.model import Segmenter
from models.segmenter.network import PRECISIONS

from .swin_peers import NORMALIZE, PEERS, Peer
from .timing import measure_peak_memory, measure_seconds, print_header, print_row, time_interleaved

PARTS = ("training", "prediction")


def time_training(args: argparse.Namespace, model: Segmenter, peers: list[Peer]) -> None:
    images = torch.randn(args.batch, 3, args.size, args.size, device=model.device)
    labels = torch.randint(args.classes, (args.batch, args.size, args.size), dtype=torch.uint8, device=model.device)

    def make_step(module: Any, compiled: bool) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(module.train().parameters(), 6e-5, fused=True)
        forward = model.forward if module is model else module.compute_loss
        compute_loss = ssformer_train.compute_loss
        if compiled:
            forward, compute_loss = (torch.compile(x, dynamic=False) for x in (forward, compute_loss))

        def compute_step_loss() -> Tensor:
            if module is model:
                return compute_loss(forward(images), labels)
            with model.autocast(model.device):
                return forward(images, labels)

        def step() -> None:
            compute_step_loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return step

    def measure_step(step: Callable[[], None]) -> tuple[float, float]:
        time: list[float] = []
        memory = measure_peak_memory(lambda: time.append(measure_seconds(step)), model.device)
        return time[0], memory

    state_gb = 3 * sum(parameter.nbytes for parameter in model.parameters()) / 1e9  # the weights and Adam's two moments
    for compiled in [False, True] if args.compile else [False]:
        steps = [make_step(module, compiled) for module in (*peers, model)]
        rounds = np.array([[measure_step(step) for step in steps] for _ in range(args.rounds)])
        times = np.median(rounds[..., 0], axis=0)
        peaks = state_gb + rounds[..., 1].max(0)
        suffix = ", compiled" if compiled else ""
        for title, figures, unit in ((f"Training step on {args.batch}", times, "s"), ("Its peak memory", peaks, "GB")):
            for peer, figure in zip(peers, figures):
                print_row(f"{title}{suffix}: {peer.library}", figure, figures[-1], unit)


@torch.no_grad()
def time_prediction(args: argparse.Namespace, model: Segmenter, peers: list[Peer], sample: Sample) -> None:
    # timm needs both sides to halve evenly at each stage.
    image = sample.load_image().resize((-(4 * args.size // -96) * 32, args.size))

    def predict(peer: Peer) -> Tensor:
        with model.autocast(model.device):
            return peer.eval()(NORMALIZE(image)[None].to(model.device))[0].max(0).indices.byte().cpu()

    functions = [partial(predict, peer) for peer in peers]
    *baseline, segshot = time_interleaved(*functions, partial(model.predict, image), rounds=args.rounds)
    for peer, time in zip(peers, baseline):
        print_row(f"Prediction at {image.width}x{image.height}: {peer.library}", time, segshot)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--root", default="datasets", help="ADE20K's directory, or a parent of it")
    add("--enc", choices=swin.SIZES, default="swin-t")
    add("--size", type=cli.parse_positive_int, default=512)
    add("--classes", type=cli.parse_positive_int, default=150)
    add("--batch", type=cli.parse_positive_int, default=2)
    add("--rounds", type=cli.parse_positive_int, default=3)
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--compile", action="store_true", help="also time training with both sides compiled")
    add("--device")
    add("--precision", choices=PRECISIONS, help="of both sides; default: the device's fastest")


def run(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    samples = data.read_dataset("ade20k", args.root, training=False).val[:64]
    classes = [*map(str, range(args.classes))]
    model = Segmenter(args.enc, "mlp", classes, args.size, None, args.device, args.precision, pretrained=False)
    model.long_side = 4 * args.size
    peers = [Peer(library, args.enc, args.classes, args.size).to(model.device) for library in args.peers]
    print(f"{args.enc}, {args.size} px, {args.classes} classes on {runs.describe_hardware(model)}")
    print_header("Peer")
    if "training" in args.parts:
        time_training(args, model, peers)
    if "prediction" in args.parts:
        time_prediction(args, model, peers, samples[0])
