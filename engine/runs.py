"""Run directories. An earlier run is never overwritten, and a resumed run keeps its flags and inputs."""

import argparse
import itertools
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from models.segmenter.files import compute_digest, open_atomic
from models.segmenter.network import EncoderDecoder

from . import VERSION, cli
from .files import encode_json, read_json
from .output_directory import RUNS, OutputDirectory, choose_directory, iterate_default_directories
from .samples import Dataset

SOURCE_ROOT = Path(__file__).parent.parent
LATEST = RUNS / "latest.txt"
SETTINGS = "settings.json"
RESULTS = "results.json"
OUTPUTS = (
    SETTINGS, RESULTS, "best.pt", "last.pt", "log.csv", "curve.png", "predictions.png", "samples.png",
    "table.md", "chart.png", "tensorboard",
)  # fmt: skip
UNSAVED_FLAGS = ("out", "resume", "download", "export", "device", "workers", "script", "command", "version")
# These may change between a stop and a resume. Files may move, because their content is compared.
RESUMABLE_FLAGS = (
    "root", "train_list", "val_list", "weights", "cache", "ckpt", "init", "checkpointing", "compile", "matcher",
    "tensorboard",
)  # fmt: skip


def read_settings(directory: Path) -> dict[str, Any] | None:
    """Return the content of settings.json, or None if it is missing or not segshot's."""
    try:
        saved = read_json(directory / SETTINGS)
    except (OSError, ValueError):
        return None
    is_run = isinstance(saved, dict) and "script" in saved and isinstance(saved.get("flags"), dict)
    return saved if is_run else None


def describe_version() -> dict[str, Any]:
    """Return segshot's version and, in a git checkout, its commit and whether a tracked file differs from that."""
    version: dict[str, Any] = {"segshot": VERSION, "commit": None, "modified": None}
    if (SOURCE_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
        commit = subprocess.run(command, cwd=SOURCE_ROOT, capture_output=True, text=True).stdout.strip()
        if commit:
            version |= {"commit": commit.removesuffix("-dirty"), "modified": commit.endswith("-dirty")}
    return version


def compute_source_digest(script: Path) -> str:
    """Return a digest of `script` and of all the code that a script may import."""
    patterns = ("data.py", "engine/**/*.py", "models/**/*.py")
    return compute_digest(script, *sorted(path for pattern in patterns for path in SOURCE_ROOT.glob(pattern)))


def parse_run_args(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """After `--resume --out DIR`, that run's flags are the defaults."""
    args = parser.parse_args(argv)
    saved = read_settings(Path(args.out)) if args.resume and args.out else None
    if saved and saved["script"] == parser.prog:
        parser.set_defaults(**saved["flags"])
        args = parser.parse_args(argv)
    args.script = parser.prog
    args.version = describe_version()  # now, since the code may be edited while it runs
    args.command = shlex.join(["python", parser.prog, *(sys.argv[1:] if argv is None else argv)])
    return args


def get_dataset_flags(args: argparse.Namespace) -> dict[str, Any]:
    return get_flag_values(args, ("data", "root", "val_list", "void"))


def inherit_dataset(args: argparse.Namespace, model: EncoderDecoder) -> None:
    """Default to the model's bands and, unless --data names another dataset, to its dataset and root."""
    trained_on = model.trained_on
    if args.data in (None, trained_on.get("data")):
        cli.set_missing_defaults(args, {flag: trained_on.get(flag) for flag in get_dataset_flags(args)})
    cli.set_missing_defaults(args, {"root": cli.parse_path("datasets"), "bands": model.bands})


def find_difference(directory: Path, settings: dict[str, Any]) -> str | None:
    """Return how the run in `directory` differs from `settings`, or None."""
    saved = read_settings(directory)
    if not saved or saved["script"] != settings["script"]:
        return f"is not a run of {settings['script']}"
    for flag, value in settings["flags"].items():
        started_with = saved["flags"].get(flag)
        if flag not in RESUMABLE_FLAGS and started_with != value:
            flag = "--" + flag.replace("_", "-")
            return f"was started without {flag}" if started_with is None else f"was started with {flag} {started_with}"
    if saved.get("inputs", settings["inputs"]) != settings["inputs"]:
        return "was started on other images, masks or weights, or by another release"
    return None


def open_run(
    args: argparse.Namespace,
    name: str,
    inputs_digest: str,
    continue_unfinished: bool = False,
    timeout_seconds: float = 0,
) -> OutputDirectory:
    """Return the run's locked directory. `inputs_digest` covers the files that the result depends on."""
    flags = json.loads(json.dumps({flag: value for flag, value in vars(args).items() if flag not in UNSAVED_FLAGS}))
    settings = {"script": args.script, "flags": flags, "inputs": inputs_digest, "version": args.version}

    def find_conflict(directory: Path) -> str | None:
        if not read_settings(directory):
            return "is not a run that segshot can read"
        if args.resume or (continue_unfinished and not (directory / RESULTS).exists()):
            return find_difference(directory, settings)
        return "holds an earlier run, which --resume would resume"

    directory = choose_directory(args.out, name, OUTPUTS, find_conflict)
    is_new = not read_settings(directory)
    if is_new and args.resume and not args.out:
        earlier = list(filter(read_settings, itertools.takewhile(Path.exists, iterate_default_directories(name))))
        if earlier:
            raise FileExistsError(
                f"{earlier[-1]} {find_conflict(earlier[-1])}. Match that, or start a run in a new --out."
            )
    with ExitStack() as on_failure:
        output_directory = on_failure.enter_context(OutputDirectory(directory, timeout_seconds))
        output_directory.remove_partial_files()
        if is_new:
            output_directory.write(SETTINGS, encode_json(settings))
        on_failure.pop_all()
    prefix = "Nothing to resume. " if args.resume else ""
    print(f"{prefix}Writing to {directory}" if is_new else f"Resuming {directory}")
    return output_directory


def read_results(output_directory: OutputDirectory | None) -> dict[str, Any] | None:
    """Return the content of results.json, or None if the run has not finished."""
    if output_directory and (output_directory.path / RESULTS).exists():
        return read_json(output_directory.path / RESULTS)
    return None


def mark_latest_checkpoint(checkpoint: Path) -> None:
    with open_atomic(LATEST) as file:
        file.write(os.fsencode(checkpoint.resolve()))


def read_latest_checkpoint() -> str:
    if not LATEST.exists():
        raise FileNotFoundError("no base training has finished here. Run train_base.py first, or pass --ckpt FILE.")
    return os.fsdecode(LATEST.read_bytes()).strip()


def get_flag_values(args: argparse.Namespace, flags: Sequence[str]) -> dict[str, Any]:
    return {flag: getattr(args, flag) for flag in flags}


def describe_run(
    args: argparse.Namespace,
    model: EncoderDecoder,
    dataset: Dataset,
    protocol: dict[str, Any],
    seconds: dict[str, float],
) -> dict[str, Any]:
    """Return the keys of results.json that record the command, protocol and timings."""
    shared = {
        "enc": model.enc,
        "dec": model.dec,
        "size": model.size,
        "dataset": dataset.variant,
        "val_images": len(dataset.val),
    }
    return {
        "command": args.command,
        "version": args.version,
        "protocol": shared | protocol,
        "timings": {"hardware": describe_hardware(model), "seconds": seconds},
    }


def describe_hardware(model: EncoderDecoder) -> str:
    if model.device.type == "cuda":
        name = torch.cuda.get_device_name(model.device)
    elif model.device.type == "cpu":
        name = f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
    else:
        name = str(model.device)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        name = f"{torch.distributed.get_world_size()} processes on {name}"
    return f"{name}, {model.precision}, torch {torch.__version__}"
