"""The flags that scripts share, and the conversion of exceptions to short error messages."""

import argparse
import gc
import io
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import torch
from PIL import Image

from models.segmenter import class_names
from models.segmenter.files import CORES, InputError
from models.segmenter.network import PRECISIONS

FOLDS = ("0", "1", "2", "3", "none")
MAX_WORKERS = 12
TOOLS_HINT = "In segshot's directory, run: pip install -r requirements-tools.txt"
INTERRUPTED = 130  # the shell's exit status after Ctrl-C


def parse_path(text: str) -> str:
    return str(Path(text).expanduser().resolve())


def parse_names(text: str) -> list[str]:
    return class_names.deduplicate(name.strip() for name in text.split(","))


def parse_choices(choices: Collection[str], text: str) -> list[str]:
    for name in parse_names(text):
        if name not in choices:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(choices)}")
    return parse_names(text)


def parse_non_negative_int(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, got {text}")
    return int(text)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, got {text}")
    return float(text)


def parse_bands(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(, *[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"must be three band numbers from 1, such as 4,3,2, got {text}")
    return tuple(map(int, text.split(",")))


def set_missing_defaults(args: argparse.Namespace, defaults: dict[str, object]) -> None:
    """For defaults that depend on other flags."""
    for flag, value in defaults.items():
        if getattr(args, flag, None) is None:
            setattr(args, flag, value)


def add_void_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--void", type=int, help="another mask value to ignore, beside 255")


def add_bands_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bands", type=parse_bands, help="a TIFF's red, green, blue; default: the model's, or 1,2,3")


def add_base_data_flags(parser: argparse.ArgumentParser, datasets: Iterable[str], folds: Iterable[str] = FOLDS) -> None:
    add = parser.add_argument
    add("--data", choices=datasets, default="voc", help="default: voc, under datasets/")
    add("--train-list", type=parse_path, help="VOC's training images, in the form of --val-list")
    add("--fold", choices=folds, default="0", help="the classes held out as novel; default: 0")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--init", type=parse_path, help="start from this checkpoint's weights")
    parser.add_argument("--tensorboard", action="store_true", help="also write the log to tensorboard/ in --out")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files").add_argument
    add("--root", type=parse_path, help="the dataset's directory, or a parent of it")
    add("--val-list", type=parse_path, help="VOC's validation images: an id or an 'image mask' pair on each line")
    add("--download", action="store_true", help="fetch VOC 2012 (2 GB) if it is not there")
    add("--out", type=parse_path, help="default: a new directory under runs/")
    add("--cache", type=parse_path, default="cache", help="for frozen features; default: cache/")
    add("--resume", action="store_true", help="resume the run in --out, or the last one with these flags")
    add("--seed", type=parse_non_negative_int, default=0)
    add_void_flag(parser)
    add_bands_flag(parser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=parse_path, help="a local file of the encoder's pretrained weights")
    add_hardware_flags(parser)


def add_hardware_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="default: cuda if there is one, else cpu")
    add("--precision", choices=PRECISIONS, help="default: the device's fastest")
    add("--workers", type=parse_non_negative_int, help="processes or threads that load images; default: by the device")


def get_core_share() -> int:
    """Return this process's share of the machine's cores, or 0 if that is one core, which its own work fills."""
    core_count = min(CORES, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return core_count if core_count > 1 else 0


def get_worker_count(args: argparse.Namespace, device: torch.device) -> int:
    """Return the number of DataLoader workers. A CPU's cores are all needed by the model."""
    if args.workers is not None:
        return args.workers
    if device.type == "cpu":
        return 0
    return min(MAX_WORKERS, get_core_share())


def run_main(
    main: Callable[[], object],
    out_of_memory_hint: str = "Lower --size",
    interrupt_hint: str = "The same command with --resume resumes from the last save.",
) -> None:
    """Run a script's `main`. Process-wide settings are made here, and never by an import."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the console cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # halves the time lost to page faults in large tensors
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # images are already processed in parallel
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below what cameras make, and segshot checks its own
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and images have many
    gc.freeze()  # torch's import leaves so many objects that collecting them would add 0.3 s to the exit
    try:
        main()
    except (InputError, OSError, FloatingPointError) as error:
        _, _, message = str(error).rpartition(f"{type(error).__name__}: ")  # drops a DataLoader worker's traceback
        sys.exit(f"error: {message.strip()}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {str(error).splitlines()[-1]}. {TOOLS_HINT}")
    except torch.OutOfMemoryError:
        sys.exit(f"error: the device is out of memory. {out_of_memory_hint}.")
    except KeyboardInterrupt:
        print(f"\nStopped. {interrupt_hint}", file=sys.stderr)
        sys.exit(INTERRUPTED)
