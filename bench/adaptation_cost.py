"""The operators that `gfss.py --shots 1 --runs 5` dispatches to adapt a Mask Transformer, beside another checkout's.

    python -m bench.speed adaptation --against ../older

It runs on a CPU, with a GPU's batches and as many support sets as all of VOC 2012 needs, on generated images.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gfss
from engine import cli
from engine.fewshot import tokens
from engine.fewshot.adaptation import MAX_GPU_PATCHES

from . import generated, operators
from .timing import ROOT, print_header, print_row

SET_COUNT = 75  # 5 runs over 1,449 queries, of which a set serves 100
TRAIN_IMAGE_COUNT = 8
PATCHES_PER_SET = 5 * 32**2
STEP_COUNTS = {"paper": gfss.STEPS, "tokens": tokens.STEPS}


def count_in_checkout(checkout: Path, voc: Path) -> dict[str, int]:
    command = [sys.executable, operators.__file__, str(checkout), str(voc), str(MAX_GPU_PATCHES // PATCHES_PER_SET)]
    with tempfile.TemporaryDirectory() as directory:
        step_counts = json.loads(subprocess.check_output(command, cwd=directory))
    return {method: count * STEP_COUNTS[method] for method, count in step_counts.items()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=cli.parse_path, required=True, help="another checkout")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        voc = generated.write_voc(Path(directory), TRAIN_IMAGE_COUNT, SET_COUNT)
        baseline, segshot = (count_in_checkout(checkout, voc) for checkout in (Path(args.against), ROOT))
    print_header(Path(args.against).name)
    for method, step_count in STEP_COUNTS.items():
        print_row(f"Operators in {step_count} steps of `{method}`", baseline[method], segshot[method], "")
    print_row("Both", sum(baseline.values()), sum(segshot.values()), "")
