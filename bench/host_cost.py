"""What a GPU would wait for: the host's operators, and its time with no arithmetic to do.

python -m bench.speed host
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import ssformer_train
from engine import cli, demo
from models.matcher import Matcher
from models.segmenter.model import Segmenter

from .operators import count_operators
from .swin_peers import Peer
from .timing import print_header, print_row, time_interleaved

CLASSES = 150
IMAGE_SIZE = 112


def build_ssformer_steps(device: str, size: int, batch: int) -> list[Callable[[], None]]:
    """Return timm's step and segshot's, without the optimizer, which is the same for both."""
    model = Segmenter("swin-t", "mlp", [*map(str, range(CLASSES))], device=device, precision="fp32", pretrained=False)
    peer = Peer("timm", "swin-t", CLASSES, crop=512).to(device)
    images = torch.zeros(batch, 3, size, size, device=device)
    labels = torch.zeros(batch, size, size, dtype=torch.uint8, device=device)

    def step(module: nn.Module, loss: Callable[[], Tensor]) -> None:
        loss().backward()
        module.zero_grad()

    return [
        partial(step, peer.train(), lambda: peer.compute_loss(images, labels)),
        partial(step, model.train(), lambda: ssformer_train.compute_loss(model(images), labels)),
    ]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=cli.parse_positive_int, default=15)


def run(args: argparse.Namespace) -> None:
    print_header("timm, plain loss")
    for title, steps in {
        "8 crops of 512 px, meta device": build_ssformer_steps("meta", 512, 8),
        "2 crops of 64 px, CPU": build_ssformer_steps("cpu", 64, 2),
    }.items():
        baseline, segshot = time_interleaved(*steps, rounds=args.rounds)
        print_row(f"Swin-T step, {title}: time", 1e3 * baseline, 1e3 * segshot, "ms")
        baseline, segshot = map(count_operators, steps)
        print_row(f"Swin-T step, {title}: operators", baseline, segshot, "")

    model = Segmenter("dinov2", "linear", ["background", "old"], IMAGE_SIZE, device="cpu", pretrained=False)
    model.matcher = Matcher(model.encoder.channels[-1], 1)
    image, mask = demo.generate_scene(np.random.default_rng(0), first_label=1)
    print("\n| Operators in `predict_many`, DINOv2-B | 1 image | 8 images |\n|---|---|---|")
    for title in ("The decoder's classes", "With an added class"):
        model.predict(image)
        counts = [count_operators(partial(list, model.predict_many([image] * count))) for count in (1, 8)]
        print(f"| {title} | {counts[0]} | {counts[1]} |")
        model.add_classes([image], [mask == 1], ["new"], quick=True)
