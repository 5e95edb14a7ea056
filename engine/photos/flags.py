"""The flags that the scripts for users' own images share."""

import argparse
from pathlib import Path

from models.segmenter.checkpoint import SHIPPED_MODELS

from ..cli import parse_path

MIN_TILE = 32


def parse_tile_size(text: str) -> int:
    if int(text) < MIN_TILE:
        raise argparse.ArgumentTypeError(f"must be at least {MIN_TILE} pixels, got {text}")
    return int(text)


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ckpt", type=parse_path, help="any checkpoint; default: VOC's 20 classes over --enc")
    add("--enc", choices=SHIPPED_MODELS, help="of the shipped model; default: dinov2, and with --only-new dinov2-s")


def select_checkpoint(args: argparse.Namespace) -> Path:
    """Return --ckpt, or a shipped model. The larger encoder is better only on the shipped classes."""
    default = "dinov2-s" if getattr(args, "only_new", False) else "dinov2"
    return Path(args.ckpt or SHIPPED_MODELS[args.enc or default])


def add_tile_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tile", type=parse_tile_size, help="predict in tiles of this many pixels, for small objects")
