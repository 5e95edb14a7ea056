"""A training run's checkpoints: the one that it starts from, best.pt and last.pt, and the exported model."""

import argparse
import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from models.segmenter import class_names
from models.segmenter.checkpoint import find_encoder_weights, pack_model, read_checkpoint, save_model, write_tensors
from models.segmenter.files import InputError
from models.segmenter.network import EncoderDecoder

from .. import cli, distributed, runs
from ..output_directory import OutputDirectory, check_output_file
from .log import TrainingLog


def open_training_run(
    args: argparse.Namespace, name: str, inputs_digest: str
) -> AbstractContextManager[OutputDirectory | None]:
    """Open the run's directory in the main process. Under torchrun, the other processes get None."""
    return runs.open_run(args, name, inputs_digest) if distributed.is_main_process() else nullcontext()


def read_initial_checkpoint(args: argparse.Namespace) -> dict[str, Any] | None:
    """Read `args.init`, if it is set, and make its architecture and --weights the defaults in `args`."""
    if not args.init:
        return None
    saved = read_checkpoint(args.init)
    cli.set_missing_defaults(args, {"enc": saved["enc"], "dec": saved["dec"], "weights": find_encoder_weights(saved)})
    cli.set_missing_defaults(args, {"bands": saved["preprocessing"]["bands"]})
    if (args.enc, args.dec) != (saved["enc"], saved["dec"]):
        raise InputError(f"--init {args.init} is {saved['enc']} + {saved['dec']}, expected {args.enc} + {args.dec}.")
    return saved


def load_initial_weights(model: EncoderDecoder, saved: dict[str, Any], novel_names: Sequence[str] = ()) -> None:
    """Copy the weights of `saved` into `model`, but for the classifier if their classes differ."""
    leaked = [name for name in novel_names if class_names.contains(saved["classes"], name)]
    if leaked:
        raise InputError(
            f"the --init checkpoint was trained on {', '.join(leaked)}, which this run holds out as novel."
        )
    if model.frozen and saved["frozen_encoder"]["id"] != model.encoder_id:
        raise InputError(f"the --init checkpoint was trained over other {model.enc} weights. Pass those as --weights.")
    model.set_band_statistics(saved["preprocessing"]["band_statistics"])
    modules = model.get_trainable_modules()
    state = modules.state_dict() | saved["state"]
    if not class_names.are_equal(saved["classes"], model.classes):
        print("The classes of the --init checkpoint differ from this run's, so the classifier starts anew.")
        grown = copy.deepcopy(model.decoder)
        grown.grow(1)
        for name, tensor in model.decoder.state_dict().items():
            if grown.state_dict()[name].shape != tensor.shape:  # it has an entry for each class
                state[f"decoder.{name}"] = tensor
    modules.load_state_dict(state)

    # The model has now seen those images too, so they must never be scored.
    records = (model.trained_on, saved["trained_on"])
    pairs = dict.fromkeys(
        pair for x in records for pair in zip_longest(x.get("images", []), x.get("photos", []), fillvalue="")
    )
    model.trained_on["images"], model.trained_on["photos"] = map(list, zip(*pairs))


def load_training_state(
    model: EncoderDecoder, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, log: TrainingLog
) -> int:
    """Restore all four from the run's last.pt, if there is one. Return the number of steps that are done."""
    saved = None
    if log.output_directory and (path := log.output_directory.path / "last.pt").exists():
        saved = read_checkpoint(path)
        if "training" not in saved:
            raise InputError(f"{path} is not this run's. Restore that, or choose another --out.")
    saved = distributed.broadcast_object(saved)
    if saved:
        model.get_trainable_modules().load_state_dict(saved["state"])
        optimizer.load_state_dict(saved["training"]["optimizer"])
        scaler.load_state_dict(saved["training"]["scaler"])
        log.entries = saved["training"]["log"]
        log.best = saved["training"]["best"]
        log.start_time -= log.entries[-1]["seconds"]
    return log.last_step


def save_training_state(
    model: EncoderDecoder,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    log: TrainingLog,
    metrics: dict[str, Any],
) -> None:
    """Log the validation `metrics`, and write last.pt, the log's files and, if the metrics are the best, best.pt."""
    tensors = model.get_trainable_modules().state_dict().values()
    log.check_finite(bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all()), log.last_step)
    is_best = log.add_metrics(metrics)
    if not log.output_directory:
        return
    if is_best:
        save_model(model, log.output_directory.path / "best.pt")  # first, since last.pt records it as saved
    log.write_files()
    state = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict(), "log": log.entries, "best": log.best}
    write_tensors(pack_model(model) | {"training": state}, log.output_directory.path / "last.pt")
    loss = log.entries[-1]["loss"]
    tqdm.write(f"step {log.last_step}: loss {loss:.3f}, mIoU {metrics['miou']:.1f}, best {log.best['miou']:.1f}")


def list_init_files(args: argparse.Namespace) -> list[Path]:
    """Return the --init checkpoint, if there is one, as further parts of a run's input digest."""
    return [Path(args.init)] if args.init else []


def is_exported_model(path: Path) -> bool:
    try:
        saved = read_checkpoint(path)
    except (OSError, ValueError):
        return False
    return "fold" in saved["trained_on"] and saved["trained_on"]["root"] is None and not saved["added"]


def check_export_path(path: Path, out: str | None) -> None:
    if out and path in [Path(out), *(Path(out, name) for name in runs.OUTPUTS)]:
        raise InputError(f"--export {path} is one of the run's own files. Choose another name.")
    check_output_file(path, "--export", is_exported_model)


def export_model(model: EncoderDecoder, path: Path) -> None:
    """Save `model` without this machine's paths."""
    model.weights = None
    model.trained_on |= {"root": None, "val_list": None}
    save_model(model, path)
