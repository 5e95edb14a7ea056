"""Times every feature on a GPU, beside its peer, on generated images and random weights. Rows print as they finish.

    python -m bench.gpu

`--against DIR` also times the papers' commands in another checkout. `--voc DIR` takes real images and DINOv2's weights;
without it nothing is downloaded. It is ended after `--minutes`. `--small` rehearses it on a CPU.
"""

import argparse
import contextlib
import faulthandler
import io
import math
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F

import data
import gfss
import predict
import ssformer_train
from engine import cli, demo, runs
from engine.files import read_json
from engine.train.log import MIN_LOG_INTERVAL
from models.segmenter.checkpoint import SHIPPED_MODELS
from models.segmenter.files import InputError
from models.segmenter.fitting import LowIoUWarning
from models.segmenter.incremental import IncrementalFitter
from models.segmenter.masks import IGNORE_INDEX, build_label_lookup_table
from models.segmenter.model import Segmenter
from models.segmenter.network import select_device

from . import generated, plain, upernet_speed
from .swin_peers import Peer
from .timing import (
    ROOT,
    TORCHRUN,
    build_peer_step,
    build_training_step,
    measure_seconds,
    print_header,
    print_row,
    time_interleaved,
    time_script,
)

STDERR = 2
CLASSES = 150
UNET_STEPS = 500
SCRIBBLE_WIDTH = 4  # pixels
SCRIBBLE_SPACING = 60


class Scale(NamedTuple):
    enc: str = "dinov2"
    resnet: str = "resnet50"
    crop: int = 512
    size: int = 448
    batch: int = 8
    image_count: int = 5000
    processes: int = 8
    train: int = 1464
    val: int = 1449
    steps: int = 150
    burst: int = 10  # steps between two clock readings, so that the host can run ahead as it does in training
    rounds: int = 3
    runs: int = 5


SMALL = Scale(
    resnet="resnet34",
    crop=64,
    size=56,
    batch=2,
    image_count=6,
    processes=2,
    train=16,
    val=16,
    steps=21,
    burst=1,
    rounds=1,
)


def build_ssformer_steps(scale: Scale, device: torch.device, compiled: bool) -> list[Callable[[], None]]:
    """Return timm's training step and ours, on one batch."""
    model = Segmenter("swin-t", "mlp", [*map(str, range(CLASSES))], device=str(device), pretrained=False)
    peer = Peer("timm", "swin-t", CLASSES, scale.crop).to(device)
    images = torch.randn(scale.batch, 3, scale.crop, scale.crop, device=device)
    labels = torch.randint(CLASSES, (scale.batch, scale.crop, scale.crop), device=device)
    functions: list[Any] = [peer.compute_loss, model, ssformer_train.compute_loss]
    peer_loss, forward, compute_loss = [torch.compile(x, dynamic=False) for x in functions] if compiled else functions
    return [
        build_peer_step(model, peer, partial(peer_loss, images, labels)),
        build_training_step(model, lambda: compute_loss(forward(images), labels)),
    ]


class Bench:
    def __init__(
        self,
        scale: Scale,
        device: str | None,
        directory: Path,
        voc: Path | None = None,
        against: Path | None = None,
        cache: Path | None = None,
    ) -> None:
        self.scale = scale
        self.directory = directory
        self.voc = voc or generated.write_voc(directory / "voc", scale.train, scale.val)
        self.dataset = data.read_voc(data.Request(self.voc))
        self.against = against
        self.cache = cache or directory / "shared-cache"
        self.is_pretrained = voc is not None  # random weights give noisy masks, which have far more objects to count
        self.checkpoint = SHIPPED_MODELS[scale.enc] if self.is_pretrained else self.write_base_checkpoint("linear")
        self.model = Segmenter.load(self.checkpoint, device=device)
        self.device = self.model.device
        self.images, self.masks = zip(*map(generated.generate_sample, range(5)))
        self.ssformer_seconds = math.nan

    def write_base_checkpoint(self, dec: str) -> Path:
        return generated.write_base_checkpoint(self.scale.enc, dec, self.scale.size, self.voc, self.directory)

    def time_calls(self, *functions: Callable[[], object]) -> list[float]:
        """Return each function's milliseconds for one call, after a warm-up."""
        burst = self.scale.burst

        def repeat(function: Callable[[], object]) -> None:
            for _ in range(burst):
                function()

        times = time_interleaved(*(partial(repeat, function) for function in functions), rounds=self.scale.rounds)
        return [1e3 * seconds / burst for seconds in times]

    def run_script(self, main: Callable[[list[str]], Any], *flags: object) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            return main([*map(str, flags), f"--device={self.device}", f"--out={tempfile.mkdtemp(dir=self.directory)}"])

    def time_ssformer_step(self, compiled: bool = False) -> None:
        batch, crop = self.scale.batch, self.scale.crop
        baseline_time, segshot_time = self.time_calls(*build_ssformer_steps(self.scale, self.device, compiled))
        suffix = "both compiled, as in a long run" if compiled else "as in a short run"
        print_row(
            f"SSformer (Swin-T) step on {batch} crops of {crop} px, {suffix}; timm", baseline_time, segshot_time, "ms"
        )
        self.ssformer_seconds = segshot_time / 1e3

    def time_compiled_ssformer_step(self) -> None:
        self.time_ssformer_step(compiled=True)

    def measure_script_step(self) -> float:
        """On ADE20K's number of classes. Its rate is that between its first log line and its last."""
        scale = self.scale
        weights = generated.write_random_weights("swin-t", self.directory)
        (self.directory / "one.txt").write_text(self.dataset.val[0].id, "utf-8")
        flags = [f"--root={self.voc}", f"--val-list={self.directory / 'one.txt'}", f"--weights={weights}", "--data=voc"]
        flags += ["--enc=swin-t", f"--size={scale.crop}", f"--batch={scale.batch}", f"--steps={scale.steps}"]
        timestamps = []
        seed_step = ssformer_train.seed_step

        def record_step(seed: int, step: int) -> None:
            timestamps.append(time.perf_counter())
            seed_step(seed, step)

        classes = [*data.VOC_CLASSES, *map(str, range(CLASSES - len(data.VOC_CLASSES)))]
        with patch.object(ssformer_train, "seed_step", record_step), patch.object(data, "VOC_CLASSES", classes):
            self.run_script(ssformer_train.main, *flags, f"--eval-every={scale.steps}")
        after_logs = timestamps[MIN_LOG_INTERVAL::MIN_LOG_INTERVAL]  # each log line waits for the device
        return (after_logs[-1] - after_logs[0]) / (MIN_LOG_INTERVAL * (len(after_logs) - 1))

    def time_ssformer_script(self) -> None:
        step = self.measure_script_step()
        print_row(
            "A step of `ssformer_train.py` on JPEGs; the bare step", 1e3 * self.ssformer_seconds, 1e3 * step, "ms"
        )

    def time_upernet(self) -> None:
        model, peer = upernet_speed.build_models(self.scale.resnet, str(self.device))
        model.size = max(64, self.scale.size)
        for title, functions in upernet_speed.build_workloads(model, peer, self.scale.batch).items():
            baseline_time, segshot_time = self.time_calls(*functions)
            print_row(
                f"{self.scale.resnet} + UPerNet. {title}; segmentation-models-pytorch",
                baseline_time,
                segshot_time,
                "ms",
            )

    @torch.no_grad()
    def time_encoder(self) -> None:
        model = self.model
        count = 4 * self.scale.batch
        images = torch.randn(count, 3, 3 * model.size // 4, model.size, device=self.device)
        peer = plain.build_timm_encoder(model.enc, tuple(images.shape[2:]), fused=True).to(self.device, model.dtype)
        baseline, segshot = self.time_calls(
            partial(plain.encode, peer, images.to(model.dtype)), partial(model.encode, images)
        )
        print_row(f"{model.enc}, an image in a batch of {count}; timm", baseline / count, segshot / count, "ms")

    def load_with_quick_classes(self) -> Segmenter:
        model = Segmenter.load(self.checkpoint, device=str(self.device))
        model.add_classes(self.images, self.masks, list(demo.SHAPES), quick=True)
        return model

    def time_one_image(self) -> None:
        image, _ = generated.generate_sample(1)
        [segshot_time] = self.time_calls(partial(self.load_with_quick_classes().predict, image))
        print(f"| `Segmenter.predict`, one image, `quick` classes | | {segshot_time:.3g} ms | |", flush=True)

    def time_many_images(self) -> None:
        """A short job has the same start-up time, so the difference between two jobs gives the rate."""
        self.load_with_quick_classes().save(self.directory / "quick.pt")
        counts = max(1, self.scale.image_count // 20), self.scale.image_count
        few, many = (generated.link_images(self.voc, self.directory / f"images{count}", count) for count in counts)
        for title, checkpoint in (("", self.checkpoint), (", `quick` classes", self.directory / "quick.pt")):
            short, long = (
                measure_seconds(partial(self.run_script, predict.main, x, "--ckpt", checkpoint)) for x in (few, many)
            )
            rate = (counts[1] - counts[0]) / (long - short)
            print(f"| `predict.py` on {counts[1]:,} images{title} | | {rate:,.0f} a second | |", flush=True)

    def time_many_processes(self) -> None:
        """On one GPU, or on each in turn. Its rate is found in the same way."""
        counts = self.scale.image_count // 2, 2 * self.scale.image_count
        launch = [*TORCHRUN, f"--nproc-per-node={self.scale.processes}", str(ROOT / "predict.py")]
        times = []
        for count in counts:
            image_directory = generated.link_images(self.voc, self.directory / f"shared{count}", count)
            flags = [
                str(image_directory),
                f"--ckpt={self.checkpoint}",
                f"--device={self.device.type}",
                f"--out={image_directory}-out",
            ]
            times.append(
                measure_seconds(partial(subprocess.run, [*launch, *flags], check=True, stdout=subprocess.DEVNULL))
            )
        rate = (counts[1] - counts[0]) / (times[1] - times[0])
        title = f"`predict.py` under `torchrun`, {self.scale.processes} processes"
        print(f"| {title} | | {rate:,.0f} a second | |", flush=True)

    def time_scribble(self) -> None:
        """Time label.py's work after one scribble, with five scribbled images and without the browser."""
        model = Segmenter.load(self.checkpoint, device=str(self.device))
        rows = [np.arange(len(mask))[:, None] % SCRIBBLE_SPACING < SCRIBBLE_WIDTH for mask in self.masks]
        scribbles = [np.where(is_labeled, mask, IGNORE_INDEX) for is_labeled, mask in zip(rows, self.masks)]

        classes = ["background", *demo.SHAPES]
        fitter = IncrementalFitter(model)
        fitter.fit(self.images, scribbles, classes)

        def fit_and_predict() -> None:
            fitter.update(0, self.images[0], scribbles[0], classes)
            model.predict(self.images[0])

        [segshot_time] = time_interleaved(fit_and_predict, rounds=self.scale.rounds)
        print(f"| From a scribble to its mask | | {segshot_time:.3g} s | |", flush=True)

    def time_fitting(self) -> None:
        model = Segmenter.load(self.checkpoint, device=str(self.device))
        side = max(64, model.size // 64 * 32)
        unet = smp.Unet("resnet34", encoder_weights=None, classes=1 + len(demo.SHAPES))
        unet.to(self.device, memory_format=torch.channels_last)
        crops = torch.randn(self.scale.batch, 3, side, side, device=self.device)
        labels = torch.zeros_like(crops[:, 0]).long()
        [step] = self.time_calls(build_peer_step(model, unet, lambda: F.cross_entropy(unet(crops), labels)))
        segshot = measure_seconds(partial(model.add_classes, self.images, self.masks, list(demo.SHAPES)))
        print_row(
            f"`add_classes`, five images; {UNET_STEPS} steps of a U-Net, scaled", UNET_STEPS * step / 1e3, segshot
        )

    def time_papers_commands(self) -> None:
        """Time the README's two commands as whole processes, on a warm cache that both checkouts share."""
        scale = self.scale
        shared_flags = [f"--device={self.device}", f"--cache={self.cache}"]
        training = ["train_base.py", f"--enc={scale.enc}", f"--size={scale.size}", f"--root={self.voc}", *shared_flags]
        if not self.is_pretrained:
            training.append(f"--weights={generated.write_random_weights(scale.enc, self.directory)}")
        time_script([*training, "--steps=1", "--no-matcher"], str(self.directory))  # fills the cache
        commands = {
            "`train_base.py --enc dinov2 --dec mask`": [*training, "--dec=mask"],
            f"`gfss.py --shots 1 --runs {scale.runs}`": ["gfss.py", "--shots=1", f"--runs={scale.runs}", *shared_flags],
        }
        # Each checkout has its own working directory, so that gfss.py finds that checkout's base model.
        directories = [(x, tempfile.mkdtemp(dir=self.directory)) for x in (ROOT, self.against) if x]
        for title, command in commands.items():
            times = []
            for checkout, directory in directories:
                output_directory = Path(directory, Path(command[0]).stem)
                seconds, _ = time_script([*command, f"--out={output_directory}"], directory, checkout)
                times.append(seconds)
                stages = read_json(output_directory / runs.RESULTS)["timings"]["seconds"]
                print(f"{checkout}: {seconds:.1f} s, of which {stages}", file=sys.stderr)
            if self.against:
                print_row(f"{title}, whole process, warm cache; {self.against.name}", times[1], times[0])
            else:
                print(f"| {title}, whole process, warm cache | | {times[0]:.3g} s | |", flush=True)

    def time_few_shot(self) -> None:
        """The baseline is scaled from its steps, and encodes each run's queries in batches."""
        model = self.model
        samples = self.dataset.val[:5]
        squares = [plain.load_padded_square(sample, build_label_lookup_table([0]), model.size) for sample in samples]
        images, labels = (torch.stack(column).to(self.device) for column in zip(*squares))
        encoder = plain.build_timm_encoder(model.enc, model.size, fused=False).to(self.device)
        with torch.no_grad():
            maps = plain.encode(encoder, images)
            [encoding] = self.time_calls(partial(plain.encode, encoder, images))
        sets = 5 * math.ceil(len(self.dataset.val) / 100)
        for checkpoint in map(self.write_base_checkpoint, ("linear", "mask")):
            base = Segmenter.load(checkpoint, device=str(self.device), precision="fp32")
            decoder = plain.build_plain_decoder(base.decoder, novel_count=5).train()
            [step] = self.time_calls(plain.build_adaptation_step(decoder, maps, labels, len(base.classes), gfss.LR))
            baseline = (sets * gfss.STEPS * step + 5 * len(self.dataset.val) * encoding / len(images)) / 1e3
            flags = ["--shots=1", "--runs=5", "--method=paper", f"--ckpt={checkpoint}", f"--device={self.device}"]
            segshot, _ = time_script(["gfss.py", *flags, f"--cache={base.dec}-cache"], str(self.directory))
            print_row(
                f"`gfss.py --method paper`, {base.dec}, whole process, cold cache; the plain baseline",
                baseline,
                segshot,
            )


# Compiling takes longest, so it comes last.
ROWS = (
    "ssformer_step", "ssformer_script", "upernet", "encoder", "one_image", "many_images", "many_processes", "fitting",
    "scribble", "few_shot", "papers_commands", "compiled_ssformer_step",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--minutes", type=cli.parse_positive_float, default=9, help="default: 9")
    parser.add_argument("--small", action="store_true", help="tiny inputs")
    parser.add_argument("--against", type=cli.parse_path, help="another checkout, such as that of an earlier release")
    parser.add_argument("--voc", type=cli.parse_path, help="the directory of VOC's JPEGImages/; default: generated")
    parser.add_argument("--cache", type=cli.parse_path, help="the papers' commands' feature cache; default: a new one")
    parser.add_argument("--runs", type=cli.parse_positive_int, default=5, help="of the README's gfss.py command")
    parser.add_argument("--device")
    args = parser.parse_args()
    if not args.small and select_device(args.device).type == "cpu":
        raise InputError("this would take hours without a GPU. Rehearse it with --small.")

    faulthandler.dump_traceback_later(60 * args.minutes, exit=True, file=STDERR)  # shows the row that was running
    failed = []
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=LowIoUWarning)
        warnings.filterwarnings("ignore", "no mask shows")
        voc, against, cache = (path and Path(path) for path in (args.voc, args.against, args.cache))
        scale = (SMALL if args.small else Scale())._replace(runs=args.runs)
        bench = Bench(scale, args.device, Path(directory), voc, against, cache)
        print(runs.describe_hardware(bench.model))
        print_header("Beside it")
        for name in args.rows:
            try:
                getattr(bench, f"time_{name}")()
            except Exception:  # the other rows are still worth having
                traceback.print_exc()
                failed.append(name)
    faulthandler.cancel_dump_traceback_later()
    if failed:
        raise InputError(f"these rows failed: {', '.join(failed)}.")


if __name__ == "__main__":
    cli.run_main(main)
