"""Times label.py as its user waits for it, in headless Chromium. It needs Linux.

python -m bench.speed page domains/clothes
"""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import ImageChops
from playwright.sync_api import Page, sync_playwright

from engine import cli
from engine.files import image_files
from engine.labels.formats import read_split_directories
from models.segmenter.images import read_image
from models.segmenter.masks import build_palette_image

from .timing import ROOT

ROUNDS = 5
PAUSE_SECONDS = 1  # on an image, or between scribbles


def write_supports(domain: Path, directory: Path, count: int) -> None:
    """Write the domain's five scribbled images again and again, each time shifted with its mask."""
    _, classes, [samples], _ = read_split_directories([domain / "strokes-0"])
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text("\n".join(classes), "utf-8")
    for index, sample in zip(range(count), itertools.cycle(samples)):
        shift = index // len(samples)
        ImageChops.offset(sample.load_image(), shift).save(directory / "images" / f"painted-{index}.png")
        ImageChops.offset(build_palette_image(sample.load_labels()), shift).save(
            directory / "masks" / f"painted-{index}.png"
        )


def write_images(domain: Path, directory: Path, count: int) -> None:
    """The domain's queries, each shifted so that no two are alike."""
    directory.mkdir()
    images = itertools.cycle(map(read_image, image_files(domain / "query" / "images")))
    for index, image in zip(range(count), images):
        ImageChops.offset(image, index).save(directory / f"{index}.jpg")


def wait_for_prediction(page: Page) -> float:
    start = time.perf_counter()
    page.wait_for_function("() => !document.querySelector('#accept').disabled", timeout=0)
    return time.perf_counter() - start


def time_scribble(page: Page, index: int) -> float:
    page.wait_for_timeout(1000 * PAUSE_SECONDS)
    page.mouse.move(700, 300 + 20 * index)
    page.mouse.down()
    page.mouse.move(760, 310 + 20 * index)
    start = time.perf_counter()
    page.mouse.up()
    wait_for_prediction(page)
    return time.perf_counter() - start


def wait_for_saved_model(page: Page) -> float:
    start = time.perf_counter()
    page.wait_for_function("() => document.querySelector('#status').textContent === 'Saved'", timeout=0)
    return time.perf_counter() - start


def time_next_image(page: Page, pause_seconds: float) -> float:
    page.wait_for_timeout(1000 * pause_seconds)
    name = page.locator("#name").text_content()
    start = time.perf_counter()
    page.keyboard.press("ArrowRight")
    page.wait_for_function("(name) => document.querySelector('#name').textContent !== name", arg=name)
    wait_for_prediction(page)
    return time.perf_counter() - start


def print_latency_row(title: str, seconds: list[float]) -> None:
    print(f"| {title} | {median(seconds):.2f} s | {max(seconds):.2f} s |", flush=True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", type=Path, help="one of bench.domains's")
    parser.add_argument("--photos", type=cli.parse_positive_int, default=5000)
    parser.add_argument("--painted", type=cli.parse_positive_int, default=5)
    parser.add_argument("--visits", type=cli.parse_positive_int, default=200)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        write_images(args.domain, Path(directory, "photos"), args.photos)
        write_supports(args.domain, Path(directory, "supports"), args.painted)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        flags = ["photos", "--out", "labels", "--support", "supports", "--no-browser"]
        start = time.perf_counter()
        server = subprocess.Popen([sys.executable, ROOT / "label.py", *flags], cwd=directory, stdout=subprocess.PIPE)
        try:
            assert server.stdout
            lines = (line.decode().strip() for line in server.stdout)
            print(
                next(line for line in lines if line.endswith("Open:")), "\n\n| Work | Median | Worst |\n|---|---|---|"
            )
            page.goto(next(lines))
            page.wait_for_selector("#name:not(:empty)")
            print_latency_row("From the command to painting", [time.perf_counter() - start])
            print_latency_row("From there to the first prediction", [wait_for_prediction(page)])
            print_latency_row(
                "From a scribble to its prediction", [time_scribble(page, index) for index in range(ROUNDS)]
            )
            print_latency_row("From the last of those to the saved model", [wait_for_saved_model(page)])
            print_latency_row(
                "The next image, after a pause", [time_next_image(page, PAUSE_SECONDS) for _ in range(ROUNDS)]
            )
            print_latency_row("The next image, without a pause", [time_next_image(page, 0) for _ in range(args.visits)])
            [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            print(f"| The server's peak memory | | {int(peak) * 1024 / 1e9:.2f} GB |")
        finally:
            server.kill()
            server.wait()
