"""Train and score SSformer: a Swin Transformer under an MLP decoder.

    python ssformer_train.py --data ade20k
    python ssformer_train.py --eval --ckpt runs/swin-b-mlp-ade20k/best.pt --mode multi

Shapes: B batch, H W pixels, h w grid, K classes.
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset
from torchvision import tv_tensors
from torchvision.transforms import v2
from tqdm import tqdm

import data
from engine import cli, distributed, runs
from engine.checks import check_dataset, check_no_overlap, compute_image_digests
from engine.drawing import encode_image, get_background_label
from engine.files import encode_json
from engine.metric import ConfusionMatrix, format_iou_table
from engine.output_directory import OutputDirectory
from engine.samples import Dataset, Sample
from engine.train import state
from engine.train.inference import MODES
from engine.train.input_bands import configure_input_bands
from engine.train.log import TrainingLog
from engine.train.pixel_loss import sum_cross_entropy
from engine.train.steps import sample_batch_indices, seed_step
from engine.train.visualization import draw_predictions
from models.segmenter import class_names
from models.segmenter.checkpoint import load_model, read_checkpoint, restore_model
from models.segmenter.files import InputError, compute_digest
from models.segmenter.layers import label_maps
from models.segmenter.masks import IGNORE_INDEX, resize_mask
from models.segmenter.network import DECODERS, ENCODERS, MEAN, STD, EncoderDecoder, Resizer, to_device

STEPS = 160_000
WARMUP_STEPS = 1_500
DEFAULTS: dict[str, Any] = {"enc": "swin-b", "dec": "mlp", "size": 512, "batch": 8, "steps": STEPS, "lr": 6e-5}
DATASET_DEFAULTS: dict[str, dict[str, Any]] = {
    "cityscapes": {"size": 1024, "batch": 2},
    "demo": {"enc": "swin-t", "size": 128, "batch": 4, "steps": 120, "lr": 3e-4},
}
CITYSCAPES_SIZE = (2048, 1024)  # its images keep this size at any crop size
MAX_ASPECT_RATIO = 4  # other images are fitted inside (this times the crop size) x (the crop size)
MIN_CROP_SIZE = 64
SCALE_RANGE = (0.5, 2)
CROP_ATTEMPTS = 10
MAX_CLASS_FRACTION = 0.75  # a crop that one class fills beyond this is drawn again
MIN_STEPS_TO_COMPILE = 10_000  # compiling takes minutes
MIN_VALIDATION_COUNT = 4
MAX_VALIDATION_INTERVAL = 4000  # steps
SHOWN_IMAGE_COUNT = 5
OUT_OF_MEMORY_HINT = "In training, add --checkpointing or raise --accumulate; with --eval, try --mode slide"


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ssformer_train.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    positive_int = cli.parse_positive_int
    add("--enc", choices=ENCODERS, help="one that gives a pyramid of maps; default: swin-b")
    add("--dec", choices=DECODERS, help="default: mlp; upernet is the paper's comparison")
    add("--data", choices=data.DATASETS, help="default: ade20k, under datasets/; for --eval, the checkpoint's")
    add("--train-list", type=cli.parse_path, help="VOC's training images, in the form of --val-list")
    add("--size", type=positive_int, help="the crop and, but in Cityscapes, the short side; default: 512, or 1024")
    add("--batch", type=positive_int, help="over all of torchrun's processes; default: 8, and 2 for Cityscapes")
    add("--steps", type=positive_int, help="the whole schedule, whose warm-up scales with it; default: 160000")
    add("--epochs", type=positive_int, help="the same, in passes over the training images")
    add("--lr", type=cli.parse_positive_float, help="default: 6e-5")
    add("--eval-every", type=positive_int, help="steps between validations and saves; default: a quarter, up to 4000")
    add("--accumulate", type=positive_int, default=1, help="split each batch into this many passes, to save memory")
    add("--checkpointing", action="store_true", help="recompute Swin's activations and the loss, to save memory")
    add("--compile", action=argparse.BooleanOptionalAction, help="the model and loss; default: in a long run on a GPU")
    add("--eval", action="store_true", help="score --ckpt, and train nothing")
    add("--ckpt", type=cli.parse_path, help="one of ours, or an SSformer checkpoint in MMSegmentation's layout")
    add("--mode", choices=MODES, default="whole", help="whole image (default), sliding window, or scales and flips")
    cli.add_training_flags(parser)
    cli.add_run_flags(parser)
    cli.add_model_flags(parser)
    args = runs.parse_run_args(parser, argv)
    if args.eval != bool(args.ckpt):
        parser.error("--eval and --ckpt FILE go together; --resume continues training, and --init starts it")
    return args


class AugmentedDataset(torch.utils.data.Dataset):
    """The paper's training crops. A key is (sample index, seed), so that a crop does not depend on the worker."""

    def __init__(self, samples: list[Sample], resizer: Resizer, crop_size: int) -> None:
        self.samples = samples
        self.resizer = resizer
        self.crop_size = crop_size
        jitters = {"brightness": 32 / 255, "contrast": 0.5, "saturation": 0.5, "hue": 0.1}
        jitter = [v2.RandomApply([v2.ColorJitter(**{name: amount})]) for name, amount in jitters.items()]
        to_dtype = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True)
        colors = [to_dtype] if resizer.band_count else [*jitter, to_dtype, v2.Normalize(MEAN, STD)]  # bands get none
        self.transform = v2.Compose([v2.RandomHorizontalFlip(), *colors, v2.ToPureTensor()])

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        index, seed = key
        torch.default_generator.manual_seed(seed)
        original = self.samples[index].load_image()
        image = v2.functional.to_image(self.resizer.resize(original, original.size).copy())  # with any further bands
        labels = tv_tensors.Mask(self.samples[index].load_labels())
        scale = float(torch.empty(()).uniform_(*SCALE_RANGE))
        width, height = self.resizer._replace(scale=scale).compute_size(image.shape[2], image.shape[1])
        image = v2.functional.resize(image, [height, width])
        labels = tv_tensors.Mask(resize_mask(labels.numpy(), (width, height)))

        random_crop = v2.RandomCrop((min(height, self.crop_size), min(width, self.crop_size)))
        for _ in range(CROP_ATTEMPTS):
            image_crop, labels_crop = random_crop(image, labels)
            pixel_counts = labels_crop.flatten().bincount()[:IGNORE_INDEX]
            if pixel_counts.max() < MAX_CLASS_FRACTION * pixel_counts.sum():
                break
        image, labels = self.transform(image_crop, labels_crop)
        padding = (0, self.crop_size - labels.shape[1], 0, self.crop_size - labels.shape[0])
        return F.pad(image, padding), F.pad(labels, padding, value=IGNORE_INDEX)


def sample_batches(sample_count: int, steps: range, args: argparse.Namespace) -> Iterator[list[tuple[int, int]]]:
    """Yield this process's keys of AugmentedDataset for each step."""
    micro_batch_count = min(args.accumulate, args.batch // distributed.get_world_size())
    for step in steps:
        indices = sample_batch_indices(sample_count, args.batch, step, args.seed)
        seeds = np.random.SeedSequence([args.seed, step, 1]).generate_state(len(indices)).tolist()
        yield distributed.shard_batch(list(zip(indices, seeds)), min_size=micro_batch_count)


def build_optimizer(model: EncoderDecoder, lr: float) -> torch.optim.Optimizer:
    """AdamW, with no weight decay on norms and position bias tables."""
    decayed: list[Tensor] = []
    undecayed: list[Tensor] = []
    for module in model.modules():
        group = decayed if isinstance(module, nn.Linear | nn.Conv2d) else undecayed
        group += module.parameters(recurse=False)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr, weight_decay=0.01, fused=True)


def compute_lr_factor(step: int, step_count: int) -> float:
    """Linear warm-up times linear decay. The warm-up scales with the schedule."""
    warmup = min(1, (step + 1) / math.ceil(step_count * WARMUP_STEPS / STEPS))
    return warmup * (1 - step / step_count)


def compute_loss(logits: Tensor, labels: Tensor, checkpointing: bool = False) -> Tensor:
    """Return the mean cross-entropy of a batch's `logits` (B, K, h, w) over its labeled pixels, `labels` (B, H, W)."""
    labeled_pixels = (labels != IGNORE_INDEX).sum().clamp(min=1)
    loss = sum_cross_entropy(logits, labels, checkpointing) / labeled_pixels
    return loss


@torch.no_grad()
def iterate_predictions(
    model: EncoderDecoder, samples: list[Sample], mode: str, worker_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each sample's labels and prediction, both (H, W) at the image's original size."""
    device = model.device
    predict, scales = MODES[mode]
    datasets = [
        data.SegmentationDataset(samples, model.classes, model.get_resizer(x), resize_labels=False) for x in scales
    ]
    loader = DataLoader(StackDataset(*datasets), num_workers=worker_count, pin_memory=device.type == "cuda")
    for pairs in loader:
        images, labels = zip(*pairs)
        with model.autocast(device):
            scores = predict(model, [to_device(image, device) for image in images])  # (1, K, h, w)
        yield to_device(labels[0][0], device), label_maps(scores, labels[0].shape[1:])[0]


def evaluate(model: EncoderDecoder, samples: list[Sample], mode: str, worker_count: int) -> dict[str, Any]:
    distributed.broadcast_buffers(model.eval())
    samples = distributed.shard_by_rank(samples)
    confusion = ConfusionMatrix(len(model.classes), model.device)
    pairs = iterate_predictions(model, samples, mode, worker_count)
    for target, prediction in tqdm(pairs, "scoring", len(samples), leave=False, unit="image"):
        confusion.add(target, prediction)
    distributed.all_reduce_sum(confusion.counts)
    return confusion.compute_metrics(model.classes)


@torch._dynamo.config.patch(suppress_errors=True)  # without a compiler, torch warns and runs eagerly
def train(
    args: argparse.Namespace, model: EncoderDecoder, dataset: Dataset, output_directory: OutputDirectory | None
) -> dict[str, Any]:
    """Train from last.pt, or from the start. Return the best validation's metrics and the log."""
    device = model.device
    worker_count = cli.get_worker_count(args, device)
    validation_interval = args.eval_every or min(MAX_VALIDATION_INTERVAL, math.ceil(args.steps / MIN_VALIDATION_COUNT))

    optimizer = build_optimizer(model, args.lr)
    scaler = torch.GradScaler(device.type, enabled=model.dtype == torch.float16)
    log = TrainingLog(output_directory, args.steps, args.tensorboard)
    steps = range(state.load_training_state(model, optimizer, scaler, log), args.steps)

    train_set = AugmentedDataset(dataset.train, model.get_resizer(), args.size)
    batches = sample_batches(len(dataset.train), steps, args)
    loader = DataLoader(train_set, batch_sampler=batches, num_workers=worker_count, pin_memory=device.type == "cuda")

    model.encoder.checkpointing = args.checkpointing
    parallel_model = distributed.wrap_model(model.train())
    forward, loss_function = parallel_model, compute_loss
    if args.compile or (args.compile is None and device.type == "cuda" and args.steps >= MIN_STEPS_TO_COMPILE):
        forward = torch.compile(parallel_model, dynamic=False)
        loss_function = torch.compile(compute_loss, dynamic=False)

    progress = tqdm(loader, "training", args.steps, initial=steps.start, disable=not output_directory)
    for step, (images, labels) in enumerate(progress, steps.start):
        seed_step(args.seed, step)
        lr = args.lr * compute_lr_factor(step, args.steps)
        for group in optimizer.param_groups:
            group["lr"] = lr
        micro_batch_count = min(args.accumulate, len(images))
        micro_images = to_device(images, device).tensor_split(micro_batch_count)  # (B, 3, H, W) each
        micro_labels = to_device(labels, device).tensor_split(micro_batch_count)  # (B, H, W) each
        is_full_batch = len(images) * distributed.get_world_size() == args.batch  # no other size is compiled
        for index, weight in enumerate(distributed.compute_loss_weights(*micro_labels)):
            with distributed.sync_gradients(parallel_model, enabled=index + 1 == micro_batch_count):
                with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
                    logits = (forward if is_full_batch else parallel_model)(micro_images[index])  # (B, K, h, w)
                batch_loss = loss_function if is_full_batch else compute_loss
                loss = batch_loss(logits, micro_labels[index], args.checkpointing)
                scaler.scale(weight * loss).backward()
            log.add_loss(weight * loss)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        is_validation_step = (step + 1) % validation_interval == 0 or step + 1 == args.steps
        if is_validation_step or (step + 1) % log.interval == 0:
            log.add_entry(step + 1, lr)
            progress.set_postfix(loss=log.entries[-1]["loss"], refresh=False)
        if is_validation_step:
            metrics = evaluate(model, dataset.val, args.mode, worker_count)
            state.save_training_state(model, optimizer, scaler, log, metrics)
            model.train()
    return log.close()


def write_results(
    args: argparse.Namespace,
    model: EncoderDecoder,
    dataset: Dataset,
    results: dict[str, Any],
    seconds: dict[str, float],
    output_directory: OutputDirectory,
) -> dict[str, Any]:
    flags = ("ckpt", "mode") if args.eval else ("batch", "accumulate", "steps", "lr", "init", "seed", "mode")
    protocol = runs.get_flag_values(args, flags) | {"crop": model.crop or model.size}
    results |= runs.describe_run(args, model, dataset, protocol, seconds)
    shown = dataset.val[:: max(1, len(dataset.val) // SHOWN_IMAGE_COUNT)][:SHOWN_IMAGE_COUNT]
    predictions = [prediction.cpu().numpy() for _, prediction in iterate_predictions(model, shown, args.mode, 0)]
    figure = draw_predictions(shown, predictions, dataset.classes, get_background_label(model))
    output_directory.write("samples.png", encode_image(figure, "PNG"))
    output_directory.write(runs.RESULTS, encode_json(results))
    print(format_iou_table({"IoU": results["iou"]}))
    print(f"mIoU {results['miou']:.1f}, pixel accuracy {results['pixel_accuracy']:.1f}: {output_directory.path}")
    return results


def run_training(args: argparse.Namespace) -> dict[str, Any]:
    # The dataset, and the defaults that depend on it
    initial_checkpoint = state.read_initial_checkpoint(args)
    cli.set_missing_defaults(args, {"data": "ade20k", "root": cli.parse_path("datasets")})
    with distributed.run_main_process_first():
        dataset = data.read_dataset_from_args(args)
        _, dataset_digest = check_dataset(dataset, args.cache)
    defaults = DEFAULTS | DATASET_DEFAULTS.get(args.data, {})
    if args.epochs:
        defaults["steps"] = args.epochs * math.ceil(len(dataset.train) / (args.batch or defaults["batch"]))
    cli.set_missing_defaults(args, defaults)
    distributed.check_batch_size(args.batch)
    if args.size < MIN_CROP_SIZE:
        raise InputError(f"--size must be at least {MIN_CROP_SIZE} for four stages, got {args.size}.")

    # The model
    torch.manual_seed(args.seed)
    long_side, short_side = CITYSCAPES_SIZE if args.data == "cityscapes" else (MAX_ASPECT_RATIO * args.size, args.size)
    with distributed.run_main_process_first():
        model = EncoderDecoder(
            args.enc, args.dec, dataset.classes, short_side, args.weights, args.device, args.precision
        )
    if len(model.encoder.channels) == 1:
        raise InputError(f"--enc must give a pyramid of maps, and {args.enc} gives one map. Use a Swin or a ResNet.")
    model.long_side = long_side
    model.crop = args.size
    model.bands = dataset.val[0].bands
    model.trained_on = runs.get_dataset_flags(args)
    model.trained_on["images"] = [sample.id for sample in dataset.train]
    model.trained_on["photos"] = compute_image_digests(dataset.train, dataset)
    if initial_checkpoint:
        state.load_initial_weights(model, initial_checkpoint)
    check_no_overlap(model.trained_on["images"], model.trained_on["photos"], dataset)

    # Training and saving
    inputs_digest = compute_digest(dataset_digest, dataset.classes, len(dataset.train), *state.list_init_files(args))
    with state.open_training_run(args, f"{args.enc}-{args.dec}-{args.data}", inputs_digest) as output_directory:
        print(f"{args.enc} + {args.dec} at {args.size} px on {runs.describe_hardware(model)}")
        configure_input_bands(model, dataset.train, dataset.val, output_directory)
        results = train(args, model, dataset, output_directory)
        if not output_directory:
            return results
        best_path = output_directory.path / "best.pt"
        print(f"The best model, of step {results['best_step']}: {best_path}")
        restore_model(model.eval(), read_checkpoint(best_path))
        seconds = {"training": results["log"][-1]["seconds"]}
        return write_results(args, model, dataset, results, seconds, output_directory)


def run_evaluation(args: argparse.Namespace) -> dict[str, Any]:
    if distributed.get_world_size() > 1:
        raise InputError("--eval runs in one process. Start it with python, not torchrun.")
    model = load_model(args.ckpt, args.weights, args.device, args.precision)
    runs.inherit_dataset(args, model)
    cli.set_missing_defaults(args, {"data": "ade20k", "dec": DEFAULTS["dec"]})
    dataset = data.read_dataset_from_args(args, training=False)
    has_own_spelling = not model.trained_on  # true of MMSegmentation's checkpoints
    are_names_equal = has_own_spelling or class_names.are_equal(model.classes, dataset.classes)
    if len(model.classes) != len(dataset.classes) or not are_names_equal:
        raise InputError(f"the {len(model.classes)} classes of {args.ckpt} are not those of --data {args.data}.")
    model.classes = dataset.classes
    if args.size:
        model.crop = args.size
        if args.data != "cityscapes":
            model.rescale(args.size)
    _, dataset_digest = check_dataset(dataset, args.cache, training=False)
    check_no_overlap(model.trained_on.get("images", []), model.trained_on.get("photos", []), dataset)

    name = f"{Path(args.ckpt).parent.name}-{args.mode}"
    inputs_digest = compute_digest(Path(args.ckpt), dataset_digest)
    with runs.open_run(args, name, inputs_digest, continue_unfinished=True) as output_directory:
        start_time = time.perf_counter()
        results = evaluate(model, dataset.val, args.mode, cli.get_worker_count(args, model.device))
        seconds = {"scoring": time.perf_counter() - start_time}
        return write_results(args, model, dataset, results, seconds, output_directory)


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    with distributed.init_distributed(args):
        return run_evaluation(args) if args.eval else run_training(args)


if __name__ == "__main__":
    cli.run_main(main, OUT_OF_MEMORY_HINT)
