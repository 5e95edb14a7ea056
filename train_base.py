"""Stage 1 of generalized few-shot segmentation: train a segmenter, then its matcher, on base classes.

    python train_base.py --enc dinov2 --dec mask

Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import data
from engine import cli, distributed, runs
from engine.cache import cache_features, collate_unpadded, get_loader_options, group_by_input_size
from engine.cell_targets import count_class_pixels
from engine.checks import check_dataset, check_no_overlap, compute_image_digests
from engine.files import encode_json
from engine.metric import ConfusionMatrix, format_iou_table
from engine.output_directory import OutputDirectory
from engine.train import state
from engine.train.input_bands import configure_input_bands
from engine.train.log import TrainingLog
from engine.train.matcher import train_matcher
from engine.train.steps import sample_batch_indices, seed_step
from models.segmenter.checkpoint import read_checkpoint, restore_model, save_model
from models.segmenter.files import InputError, compute_digest
from models.segmenter.layers import label_maps
from models.segmenter.masks import build_label_lookup_table
from models.segmenter.network import DECODERS, ENCODERS, EncoderDecoder, to_device
from models.vit import ViT

OUT_OF_MEMORY_HINT = "Lower --batch, --workers or --size"
LAYER_DECAY = 0.8  # with --encoder-lr, each block of a ViT learns at this fraction of the next one's rate


class Recipe(NamedTuple):
    optimizer: str  # sgd, nesterov or adamw
    epochs: int
    lr: float
    lr_factors: Mapping[str, float] = {}  # for the encoder, and for the decoder's submodules by name
    label_smoothing: float = 0
    flip_count: int = 2  # 2 flips horizontally, and 4 also vertically
    min_object_pixels: int = 0  # an image is trained on if one base class covers this many
    novel_pixels: str = "background"  # or "void", which is ignored


# "paper" follows the paper's text, "released" its code, and "fast" is ours.
RECIPES = {
    "paper": Recipe("sgd", 100, 2.5e-4),
    "released": Recipe(
        "nesterov", 100, 5e-3, {"encoder": 0.5}, 0.1, flip_count=4, min_object_pixels=16_384, novel_pixels="void"
    ),
    "fast": Recipe("adamw", 20, 1e-3, {"encoder": 0.1}),
}
# The Mask Transformer's classes must separate and its logits must sharpen. But its blocks overfit early, and its
# projections would discard the features that only novel classes need.
MASK_LR_FACTORS = {
    "cls_emb": 4, "mask_norm": 100, "blocks": 0.05, "proj_dec": 0.02, "proj_patch": 0.02, "proj_classes": 0.02,
    "encoder": 1 / 7,
}  # fmt: skip
FAST_RECIPES = {  # by decoder; tuned on a held-out third of the training list
    "linear": Recipe("adamw", 20, 3e-3, {"encoder": 1 / 30}),
    "upernet": Recipe("adamw", 20, 1e-4, {"classifier": 30}),
    "mask": Recipe("adamw", 5, 7e-4, MASK_LR_FACTORS),
}


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("train_base.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--enc", choices=ENCODERS, help="default: dinov2, and dinov2-s for the demo")
    add("--dec", choices=DECODERS, help="default: linear")
    cli.add_base_data_flags(parser, data.FEW_SHOT_DATASETS)
    add("--novel", help="the classes held out, by name, as A,B, in place of --fold")
    add("--recipe", choices=RECIPES, help="default: paper, which follows its text; for --dec mask and the demo, fast")
    add("--size", type=cli.parse_positive_int, help="an image's long side; default: 448, and 224 for the demo")
    add("--epochs", type=cli.parse_positive_int, help="default: the recipe's")
    add("--steps", type=cli.parse_positive_int, help="the whole schedule's length, in place of --epochs")
    add("--batch", type=cli.parse_positive_int, default=8, help="over all of torchrun's processes; default: 8")
    add("--lr", type=cli.parse_positive_float, help="default: the recipe's")
    add("--encoder-lr", type=cli.parse_positive_float, help="train the encoder at this rate; a ViT is else frozen")
    add("--matcher", action=argparse.BooleanOptionalAction, default=True, help="train the matcher at the end")
    add("--export", type=cli.parse_path, help="also write the finished model here, without this machine's paths")
    cli.add_training_flags(parser)
    cli.add_run_flags(parser)
    cli.add_model_flags(parser)
    return runs.parse_run_args(parser, argv)


def select_recipe(args: argparse.Namespace) -> Recipe:
    """Return the recipe, and fill in the defaults of `args` that depend on other flags."""
    if args.data == "demo":
        cli.set_missing_defaults(args, {"enc": "dinov2-s", "size": 224, "recipe": "fast"})
    cli.set_missing_defaults(args, {"enc": "dinov2", "dec": "linear", "size": 448})
    cli.set_missing_defaults(args, {"recipe": DECODERS[args.dec].default_recipe})
    recipe = RECIPES[args.recipe]
    if args.recipe == "fast":
        recipe = FAST_RECIPES.get(args.dec, recipe)
    cli.set_missing_defaults(args, {"epochs": recipe.epochs, "lr": recipe.lr, "root": cli.parse_path("datasets")})
    if args.novel:
        args.fold = "none"
    return recipe


def sample_batches(
    dataset: data.SegmentationDataset, steps: range, batch_size: int, seed: int, group_shapes: bool
) -> Iterator[list[int]]:
    """Yield this process's dataset indices for each step, with a random flip of each image."""
    samples = dataset.samples
    sort_keys = np.array([np.subtract(*dataset.resizer.compute_size(*sample.size)) for sample in samples])
    for step in steps:
        indices = np.array(
            sample_batch_indices(len(samples), batch_size, step, seed, sort_keys if group_shapes else None)
        )
        horizontal, vertical = np.random.default_rng([seed, step, 1]).random((2, len(indices))) < 0.5
        flips = (horizontal + 2 * vertical) % dataset.flip_count
        yield distributed.shard_batch((indices * dataset.flip_count + flips).tolist())


def build_optimizer(
    model: EncoderDecoder, recipe: Recipe, lr: float, encoder_lr: float | None
) -> torch.optim.Optimizer:
    parameters_by_lr: dict[float, list[Tensor]] = defaultdict(list)
    for name, parameter in model.decoder.named_parameters():
        parameters_by_lr[lr * recipe.lr_factors.get(name.split(".")[0], 1)].append(parameter)
    encoder_lr = encoder_lr or lr * recipe.lr_factors.get("encoder", 1)
    for name, parameter in model.encoder.named_parameters():
        if parameter.requires_grad:
            layers_above = model.encoder.count_layers_above(name) if isinstance(model.encoder, ViT) else 0
            parameters_by_lr[encoder_lr * LAYER_DECAY**layers_above].append(parameter)
    groups = [{"params": parameters, "lr": group_lr} for group_lr, parameters in parameters_by_lr.items()]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    sgd = torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-4, nesterov=recipe.optimizer == "nesterov", fused=True)
    for parameters in parameters_by_lr.values():  # if fp16 skips the first step, torch leaves these uninitialized
        sgd.state.update({parameter: {"momentum_buffer": torch.zeros_like(parameter)} for parameter in parameters})
    return sgd


def compute_lr_factor(step: int, step_count: int, warmup_steps: int) -> float:
    """Linear warm-up times cosine decay."""
    warmup = min(1, (step + 1) / (warmup_steps + 1))
    return warmup * (1 + math.cos(math.pi * step / step_count)) / 2


def compute_loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    """Return the mean cross-entropy of a batch's `logits` (B, K, h, w) over its labeled pixels, `labels` (B, H, W).

    It is taken on cells of about 7 px, against each class's pixel count, which is a 49th of the work on pixels.
    """
    stride = labels.shape[1] // logits.shape[2]
    pixel_counts = count_class_pixels(labels, logits.shape[1], stride)  # (B, K, rows, columns)
    targets = pixel_counts.lerp(pixel_counts.mean(1, keepdim=True), label_smoothing)
    cell_logits = F.interpolate(logits.float(), targets.shape[2:], mode="bilinear")
    loss = F.cross_entropy(cell_logits, targets, reduction="sum") / pixel_counts.sum().clamp(min=1)
    return loss


@torch.no_grad()
def evaluate(model: EncoderDecoder, loader: DataLoader, is_encoded: bool) -> dict[str, Any]:
    """Score each validation image at its original size."""
    device = model.device
    model.eval()
    distributed.broadcast_buffers(model.get_trainable_modules())
    confusion = ConfusionMatrix(len(model.classes), device)
    for inputs, labels in tqdm(loader, "validating", leave=False, delay=2, disable=not distributed.is_main_process()):
        with model.autocast(device):
            logits = model(to_device(inputs, device), is_encoded=is_encoded)  # (B, K, h, w)
        for image_logits, target in zip(logits.split(1), labels):
            confusion.add(to_device(target, device), label_maps(image_logits, target.shape)[0])
    distributed.all_reduce_sum(confusion.counts)
    model.train()
    return confusion.compute_metrics(model.classes)


def train(
    args: argparse.Namespace,
    recipe: Recipe,
    model: EncoderDecoder,
    train_set: data.SegmentationDataset,
    val_set: data.SegmentationDataset,
    output_directory: OutputDirectory | None,
) -> dict[str, Any]:
    """Train from last.pt, or from the start. Return the best epoch's metrics and the log."""
    device = model.device
    steps_per_epoch = math.ceil(len(train_set.samples) / args.batch)
    step_count = args.steps or args.epochs * steps_per_epoch
    warmup_steps = step_count // 20 if recipe.optimizer == "adamw" else 0

    optimizer = build_optimizer(model, recipe, args.lr, args.encoder_lr)
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    scaler = torch.GradScaler(device.type, enabled=model.dtype == torch.float16)
    log = TrainingLog(output_directory, step_count, args.tensorboard)
    steps = range(state.load_training_state(model, optimizer, scaler, log), step_count)

    # An encoder that trains sees a batch's padding, so its batches hold images of similar shapes.
    batches = sample_batches(train_set, steps, args.batch, args.seed, group_shapes=not model.frozen)
    options = get_loader_options(train_set, device, args.workers)
    train_loader = DataLoader(train_set, batch_sampler=batches, collate_fn=train_set.collate, **options)
    val_batches = distributed.shard_by_rank(group_by_input_size(val_set, range(len(val_set)), device))
    options = get_loader_options(val_set, device, args.workers)
    val_loader = DataLoader(val_set, batch_sampler=val_batches, collate_fn=collate_unpadded, **options)

    parallel_model = distributed.wrap_model(model.train())
    progress = tqdm(train_loader, "training", step_count, initial=steps.start, disable=not output_directory)
    for step, (inputs, labels, image_sizes) in enumerate(progress, steps.start):
        seed_step(args.seed, step)
        lr_factor = compute_lr_factor(step, step_count, warmup_steps)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs):
            group["lr"] = peak_lr * lr_factor
        inputs = to_device(inputs, device)  # images (B, 3, H, W), or their cached features (B, C, h, w)
        labels = to_device(labels, device)  # (B, H, W)
        with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
            logits = parallel_model(inputs, image_sizes, is_encoded=train_set.is_encoded)  # (B, K, h, w)
        loss = compute_loss(logits, labels, recipe.label_smoothing)
        [weight] = distributed.compute_loss_weights(labels)  # 1, except under torchrun
        scaler.scale(weight * loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        log.add_loss(weight * loss)
        is_validation_step = (step + 1) % steps_per_epoch == 0 or step + 1 == step_count
        if is_validation_step or (step + 1) % log.interval == 0:
            log.add_entry(step + 1, args.lr * lr_factor)
            progress.set_postfix(loss=log.entries[-1]["loss"], refresh=False)
        if is_validation_step:
            metrics = evaluate(model, val_loader, val_set.is_encoded)
            state.save_training_state(model, optimizer, scaler, log, metrics)
    return log.close()


def run(args: argparse.Namespace) -> dict[str, Any]:
    initial_checkpoint = state.read_initial_checkpoint(args)
    recipe = select_recipe(args)
    distributed.check_batch_size(args.batch)
    if args.export:
        state.check_export_path(Path(args.export), args.out)

    # The dataset
    with distributed.run_main_process_first():
        dataset = data.read_dataset_from_args(args)
        base, novel = data.split_classes(dataset, args.fold, cli.parse_names(args.novel) if args.novel else ())
        pixel_counts, dataset_digest = check_dataset(dataset, args.cache)
    if len(base) < 2:
        raise InputError("--novel holds out every class. To add classes to the default model, use predict.py.")
    samples = [sample for sample in dataset.train if pixel_counts[sample][base[1:]].max() >= recipe.min_object_pixels]
    if not samples:
        raise InputError(f"no image has {recipe.min_object_pixels:,} pixels of a base class. Use another --recipe.")
    base_names = [dataset.classes[label] for label in base]
    novel_names = [dataset.classes[label] for label in novel]
    print(f"Fold {args.fold}. Held out as novel, and {recipe.novel_pixels} for now: {', '.join(novel_names) or 'none'}")

    # The model
    torch.manual_seed(args.seed)
    stores_encoder = bool(args.encoder_lr or (initial_checkpoint and not initial_checkpoint["frozen_encoder"]))
    with distributed.run_main_process_first():
        model = EncoderDecoder(
            args.enc, args.dec, base_names, args.size, args.weights, args.device, args.precision, True, stores_encoder
        )
    model.encoder.requires_grad_(bool(args.encoder_lr) or not ENCODERS[args.enc].frozen)
    if args.recipe == "fast":
        print("This recipe and the decoder's starting weights are ours. For the paper's, pass --recipe paper.")
    elif hasattr(model.decoder, "initialize_randomly"):
        model.decoder.initialize_randomly()
    model.bands = samples[0].bands
    model.trained_on = runs.get_dataset_flags(args) | runs.get_flag_values(args, ("fold", "recipe"))
    model.trained_on |= {"novel": novel_names, "novel_pixels": recipe.novel_pixels}
    model.trained_on |= {"images": [sample.id for sample in samples], "photos": compute_image_digests(samples, dataset)}
    if initial_checkpoint:
        state.load_initial_weights(model, initial_checkpoint, novel_names)
    check_no_overlap(model.trained_on["images"], model.trained_on["photos"], dataset)

    name = f"{args.enc}-{args.dec}-{args.data}-fold{args.fold}"
    inputs_digest = compute_digest(
        dataset_digest, dataset.classes, len(samples), model.encoder_id, *state.list_init_files(args)
    )
    with state.open_training_run(args, name, inputs_digest) as output_directory:
        print(f"{args.enc} + {args.dec} on {len(samples)} images at {args.size} px, on {runs.describe_hardware(model)}")
        configure_input_bands(model, samples, dataset.val, output_directory)
        args.workers = cli.get_worker_count(args, model.device)
        lookup_table = build_label_lookup_table(base, ignored=novel if recipe.novel_pixels == "void" else ())
        train_set = data.SegmentationDataset(samples, base_names, model.get_resizer(), lookup_table, recipe.flip_count)
        val_set = replace(train_set, samples=dataset.val, flip_count=1, resize_labels=False)

        # Training and saving
        results = distributed.broadcast_object(runs.read_results(output_directory))
        if not results:
            start_time = time.perf_counter()
            with distributed.run_main_process_first():
                train_features = cache_features(model, train_set, args.cache, args.workers)
                val_features = cache_features(model, val_set, args.cache, args.workers)
            seconds = {"setup_and_encoding": time.perf_counter() - start_time}
            results = train(args, recipe, model, train_features, val_features, output_directory)
            seconds["training"] = results["log"][-1]["seconds"]
            protocol = runs.get_flag_values(args, ("fold", "recipe", "batch", "lr", "encoder_lr", "init", "seed"))
            protocol |= {"novel_pixels": recipe.novel_pixels, "train_images": len(samples)}
            protocol["steps"] = results["log"][-1]["step"]
            protocol["scoring"] = (
                "the best epoch on the validation list, at each image's original size, with background"
            )
            results |= runs.describe_run(args, model, dataset, protocol, seconds)
        if not output_directory:
            return results
        output_directory.write(runs.RESULTS, encode_json(results))
        best_path = output_directory.path / "best.pt"
        if novel:
            runs.mark_latest_checkpoint(best_path)
        print(format_iou_table({"IoU": results["iou"]}))
        print(f"mIoU {results['miou']:.1f}, background included, at step {results['best_step']}: {best_path}")

        # The matcher, which is ours. The run is complete without it, and --resume adds a missing one.
        restore_model(model.eval(), read_checkpoint(best_path))
        if args.matcher and not model.matcher:
            start_time = time.perf_counter()
            model.matcher = train_matcher(model, samples, pixel_counts, base, args.seed, args.cache, args.workers)
            save_model(model, best_path)
            results["timings"]["seconds"]["matcher"] = time.perf_counter() - start_time
            output_directory.write(runs.RESULTS, encode_json(results))
    if args.export:
        state.export_model(model, Path(args.export))
    return results


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    with distributed.init_distributed(args):
        return run(args)


if __name__ == "__main__":
    cli.run_main(main, OUT_OF_MEMORY_HINT)
