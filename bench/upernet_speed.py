"""Times ResNet + UPerNet beside segmentation-models-pytorch's, at equal width and precision, with random weights.

python -m bench.speed upernet --enc resnet50 --sizes 224 448
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import train_base
from engine import cli, demo, runs
from models.segmenter.masks import resize_mask
from models.segmenter.model import Segmenter

from .swin_peers import NORMALIZE
from .timing import build_peer_step, build_training_step, print_header, print_row, time_interleaved

CLASSES = 16


def build_models(enc: str, device: str | None) -> tuple[Segmenter, nn.Module]:
    model = Segmenter(enc, "upernet", [*map(str, range(CLASSES))], device=device, pretrained=False)
    peer = smp.UPerNet(
        enc, encoder_weights=None, decoder_channels=model.decoder.classifier.in_channels, classes=CLASSES
    )
    return model, peer.to(model.device, memory_format=torch.channels_last)


def build_workloads(model: Segmenter, peer: nn.Module, batch: int) -> dict[str, tuple[Callable[[], object], ...]]:
    """Return (the peer's, segshot's) functions by title: training, which must be timed first, and prediction."""
    image, mask = demo.generate_scene(np.random.default_rng(0), first_label=1)
    W, H = model.get_resizer().compute_size(*image.size)
    images = model.preprocess(image).repeat(batch, 1, 1, 1).to(model.device, memory_format=torch.channels_last)
    labels = torch.from_numpy(resize_mask(mask, (W, H))).repeat(batch, 1, 1).to(model.device).long()

    steps = (
        build_peer_step(model, peer, lambda: F.cross_entropy(peer(images), labels)),
        build_training_step(model, lambda: train_base.compute_loss(model(images), labels)),
    )

    @torch.no_grad()
    def predict_with_peer(image: Image.Image) -> Tensor:
        if peer.training:
            peer.eval()
        with model.autocast(model.device):
            logits = peer(NORMALIZE(image)[None].to(model.device, memory_format=torch.channels_last))
        return logits[0].max(0).indices.byte().cpu()

    image = image.resize((W, H))
    predictions = partial(predict_with_peer, image), partial(model.predict, image)
    return {f"Training step on {batch} at {W}x{H}": steps, f"Image to label map at {W}x{H}": predictions}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--enc", choices=["resnet34", "resnet50"], default="resnet50")
    add("--sizes", type=cli.parse_positive_int, nargs="+", default=[224, 448])
    add("--batch", type=cli.parse_positive_int, default=2)
    add("--rounds", type=cli.parse_positive_int, default=3)
    add("--device")


def run(args: argparse.Namespace) -> None:
    model, peer = build_models(args.enc, args.device)
    print(f"{args.enc} + UPerNet, {model.decoder.classifier.in_channels} wide, on {runs.describe_hardware(model)}")
    print_header(f"segmentation-models-pytorch {smp.__version__}")
    for model.size in args.sizes:
        for title, pair in build_workloads(model, peer, args.batch).items():
            baseline, segshot = time_interleaved(*pair, rounds=args.rounds)
            print_row(title, baseline, segshot)
