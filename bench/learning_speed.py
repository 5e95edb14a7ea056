"""Times fitting and predicting as `predict.py --only-new` does them, beside another checkout if one is named.

python -m bench.speed learning domains/road_cracks --against ../older
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from engine.labels.formats import read_split_directories

from .timing import ROOT

# It runs in each checkout, and so uses only the documented interface.
SCRIPT = """
import json, sys, time
from PIL import Image
from models import Segmenter

classes, image_paths, mask_paths, query_paths = json.loads(sys.argv[1])
model = Segmenter.load("dinov2-s")
model.drop_base_classes(first=classes)
images, masks = ([Image.open(path) for path in paths] for paths in (image_paths, mask_paths))
times = [time.perf_counter()]
model.add_classes(images, masks, classes[1:])
times.append(time.perf_counter())
query_count = len(list(model.predict_many(query_paths)))
times.append(time.perf_counter())
model.add_classes(images, masks, classes[1:], forecast=False)
model.predict(images[0])
print(json.dumps([times[1] - times[0], (times[2] - times[1]) / query_count, time.perf_counter() - times[2]]))
"""
QUERY_COUNT = 8
ROW_TITLES = (
    "Fitting, with encoding and cross-validation",
    "Each further image",
    "Fitting again, and predicting a support",
)


def time_checkout(checkout: Path, domain: Path) -> list[float]:
    _, classes, (supports, queries), _ = read_split_directories([domain / "support-0", domain / "query"])
    paths = (
        [sample.image_path.resolve() for sample in supports],
        [sample.mask_path.resolve() for sample in supports],
        [sample.image_path.resolve() for sample in queries[:QUERY_COUNT]],
    )
    command = [sys.executable, "-c", SCRIPT, json.dumps([classes, *paths], default=str)]
    return json.loads(subprocess.check_output(command, cwd=checkout, text=True))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", type=Path, help="one of bench.domains's")
    parser.add_argument("--against", type=Path, help="another checkout")


def run(args: argparse.Namespace) -> None:
    baseline = dict(zip(ROW_TITLES, time_checkout(args.against, args.domain))) if args.against else {}
    for title, seconds in zip(ROW_TITLES, time_checkout(ROOT, args.domain)):
        beside = f"{baseline[title]:.2f} s | {baseline[title] / seconds:.1f}x" if title in baseline else "|"
        print(f"| {title} | {seconds:.2f} s | {beside} |")
