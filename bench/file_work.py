"""predict.py's work on files, without the network, which is what limits it on a GPU.

    python -m bench.speed files subset

A labeled mask of each image's size replaces the network's output. It starts itself under torchrun.
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

import data
from engine import cli, distributed
from engine.photos.input_files import InputFiles
from engine.photos.journal import Journal
from engine.photos.pipeline import predict_files, predict_shards
from models.segmenter import inference
from models.segmenter.batching import Crop
from models.segmenter.files import CORES
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.model import Segmenter

from .timing import ROOT, TORCHRUN, print_header, print_row, time_interleaved


def time_file_work(root: str, rounds: int) -> None:
    dataset = data.read_dataset("voc", root)
    samples = dataset.train + dataset.val
    files = InputFiles([str(sample.image_path) for sample in samples])
    by_size = {sample.size: sample for sample in samples}
    maps = {size: torch.from_numpy(x.load_labels() % IGNORE_INDEX).expand(1, 2, -1, -1) for size, x in by_size.items()}
    model = Segmenter("dinov2-s", "linear", data.VOC_CLASSES, device="cpu", pretrained=False)
    batcher = model.build_batcher()._replace(device=torch.device("cuda"))  # for a GPU's batch sizes
    main_process_seconds = []

    def look_up_masks(crops: list[Crop], _score_maps: None) -> list[tuple]:
        return [([crop], maps[crop.image_size], torch.empty(1, 0)) for crop in crops]

    def run_main_process(worker_count: int) -> None:
        journal = Journal(Path(tempfile.mkdtemp(dir=scratch)))
        with journal:
            predict_files(model, batcher, worker_count, files, journal)

    def run_single_process(worker_count: int) -> None:
        if distributed.is_main_process():
            start = time.process_time()
            with patch.object(distributed, "get_world_size", lambda: 1):
                run_main_process(worker_count)
            if worker_count:
                main_process_seconds.append(time.process_time() - start)

    def run_all_processes() -> None:
        if distributed.is_main_process():
            run_main_process(cli.get_core_share())
        else:
            predict_shards(model, batcher, cli.get_core_share())

    without_network = patch.multiple(inference, score_batch=lambda *_: None, upsample_batch=look_up_masks)
    with without_network, tempfile.TemporaryDirectory() as scratch:
        functions = partial(run_single_process, 0), partial(run_single_process, CORES), run_all_processes
        times = time_interleaved(*functions, rounds=rounds)
    times.append(median(main_process_seconds or [1]))
    serial, with_workers, under_torchrun, main_process = (1e3 * seconds / len(samples) for seconds in times)
    print_header("No workers")
    print_row(f"One image's files, of {len(samples)}: {CORES} workers", serial, with_workers, "ms")
    print_row("The same: the main process's CPU time", serial, main_process, "ms")
    print_row(f"The same: {distributed.get_world_size()} processes under torchrun", serial, under_torchrun, "ms")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", type=cli.parse_path, help="VOC's directory")
    parser.add_argument("--processes", type=cli.parse_positive_int, default=2)
    parser.add_argument("--rounds", type=cli.parse_positive_int, default=15)


def run(args: argparse.Namespace) -> None:
    if not torch.distributed.is_torchelastic_launched():
        command = [f"--nproc-per-node={args.processes}", "-m", "bench.speed", "files", args.root]
        subprocess.run([*TORCHRUN, *command, f"--rounds={args.rounds}"], cwd=ROOT, check=True)
        return
    with distributed.init_distributed(argparse.Namespace(device="cpu"), trains=False):
        time_file_work(args.root, args.rounds)
