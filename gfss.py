"""Stage 2 of generalized few-shot segmentation: add the novel classes from a few shots, and score base and novel.

    python gfss.py --shots 1 --runs 5

The paper's method is `adapt`, with `compute_loss`. The other methods are in engine/fewshot/.
Shapes: S support sets, B images in each, H W pixels, h w grid, K classes.
"""

import argparse
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from tqdm import tqdm, trange

import data
from engine import cli, runs
from engine.cache import cache_features
from engine.checks import check_dataset, check_no_overlap
from engine.drawing import encode_image
from engine.fewshot import adaptation
from engine.fewshot.adaptation import Heads, SupportBatch, adjust_prediction
from engine.fewshot.methods import METHODS, SCHEDULES, can_adapt, parse_methods
from engine.fewshot.protocol import (
    UNADAPTED,
    EpisodeId,
    Method,
    QueryImage,
    Task,
    iterate_query_batches,
    load_scores,
    open_progress_directory,
    predict_unadapted,
    save_scores,
    summarize_runs,
)
from engine.fewshot.visualization import draw_episode
from engine.files import encode_json
from engine.metric import ConfusionMatrix, format_iou_table
from engine.output_directory import OutputDirectory
from engine.samples import Dataset
from models.segmenter import class_names
from models.segmenter.checkpoint import load_model
from models.segmenter.files import InputError, compute_digest
from models.segmenter.layers import label_maps
from models.segmenter.masks import build_label_lookup_table
from models.segmenter.network import EncoderDecoder, to_device

LR = 0.01  # the released code's, with which the published table was made; the paper's text says 1.25e-3
STEPS = 300
SAVE_INTERVAL = 64  # queries
OUT_OF_MEMORY_HINT = "Lower --batch, --workers or --shots"


def parse_query_count(text: str) -> int | str:
    return text if text == "all" else cli.parse_positive_int(text)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gfss.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--ckpt", type=cli.parse_path, help="a checkpoint of train_base.py; default: the latest run's best.pt")
    add("--shots", type=cli.parse_positive_int, default=1, help="support images for each novel class; default: 1")
    add("--runs", type=cli.parse_positive_int, default=5, help="default: 5")
    add("--queries", type=parse_query_count, default=100, help="that a support set serves: 1, 100 (default) or all")
    methods = f"any of paper, {', '.join(METHODS)}, as A,B"
    add("--method", type=parse_methods, help=f"{methods}; default: paper,match, and tokens for a Mask Transformer")
    add("--lr", type=cli.parse_positive_float, help="default: 0.01; tokens goes by the recipe, diam by the features")
    add("--steps", type=cli.parse_positive_int, help="default: 300, and 100 for diam and tokens")
    add("--novel", help="the classes to add, by name, as A,B; default: those that the checkpoint held out")
    add("--batch", type=cli.parse_positive_int, help="support sets adapted at once; default: by the device")
    add("--data", choices=data.FEW_SHOT_DATASETS, help="default: the checkpoint's, as is --root")
    add("--fold", choices=cli.FOLDS, help="must be the checkpoint's")
    cli.add_run_flags(parser)
    cli.add_model_flags(parser)
    return runs.parse_run_args(parser, argv)


def compute_loss(logits: Tensor, pixel_counts: Tensor) -> Tensor:
    """Return (S,): each support set's mean cross-entropy over its labeled pixels, after Algorithm 1.

    Both arguments are on cells of about 7 px. `logits` are (S, B, K, rows, columns). `pixel_counts` are
    (S, B, 1 + novel classes, rows, columns): each label's pixels in each cell, and 0 in the padding.
    """
    novel_count = pixel_counts.shape[2] - 1
    log_probabilities = adjust_prediction(logits.log_softmax(2), novel_count, dim=2)  # background, then novel
    labeled_pixels = pixel_counts.sum((1, 2, 3, 4)).clamp(min=1)
    loss = -(pixel_counts * log_probabilities).sum((1, 2, 3, 4)) / labeled_pixels
    return loss


@torch.enable_grad()
@sdpa_kernel(adaptation.ATTENTION_BACKENDS, set_priority=True)
def adapt(model: EncoderDecoder, supports: SupportBatch, lr: float, step_count: int) -> Heads:
    """The paper's inference stage: append random novel classes to the decoder's head, and train it on the supports.

    A head is the whole classifier, or a Mask Transformer's class embeddings and its norm across classes.
    Each support set has its own head, so the sum of their losses trains them independently.
    """
    device = model.device
    heads = adaptation.initialize_heads(model.decoder, supports.novel_count, supports.seeds)  # (S, K, ...) each
    optimizer = torch.optim.SGD(heads.values(), lr, fused=True)
    scaler = torch.GradScaler(device.type, adaptation.LOSS_SCALE, enabled=model.dtype == torch.float16)
    for _ in trange(step_count, desc="steps", leave=False, delay=2):
        with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
            logits = adaptation.classify(model.decoder, heads, supports.embedded, supports.padding_mask)
        losses = compute_loss(supports.upsample_to_cells(logits), supports.pixel_counts)
        assert losses.shape == (len(supports.seeds),), "compute_loss must return one value for each support set"
        scaler.scale(losses.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return heads


def prepare_paper(task: Task) -> Method:
    """Adapt to every support set of every run, and return the function that predicts a query with those heads."""
    model = task.model
    if can_adapt("tokens", model.dec) and model.device.type == "cpu":
        print("paper is slow under a Mask Transformer on a CPU. To omit it, pass --method match,tokens.")
    for episode_ids in adaptation.iterate_pending_episodes(task, "paper"):
        heads = adapt(model, adaptation.load_supports(task, episode_ids), task.lr or LR, task.steps or STEPS)
        adaptation.save_heads(task, "paper", episode_ids, heads)
    heads_by_episode = adaptation.load_heads(task, "paper")

    def predict(query: QueryImage, episode_ids: list[EpisodeId]) -> list[Tensor]:
        heads = adaptation.stack_heads([heads_by_episode[episode_id] for episode_id in episode_ids])
        with model.autocast(model.device):
            logits = adaptation.classify(model.decoder, heads, query.embedded.expand(len(episode_ids), -1, -1, -1))
        return list(label_maps(logits, query.size).split(1))

    return predict


def evaluate(task: Task, methods: dict[str, Method]) -> dict[str, list[ConfusionMatrix]]:
    """Return each method's confusion matrix in each run. A query is encoded once, for all runs and methods."""
    confusions, scored_ids = load_scores(task, list(methods))
    queries = [sample for sample in task.episode_ids_by_query if sample.id not in scored_ids]
    query_count = len(task.episode_ids_by_query)
    saved_count = len(scored_ids)
    with tqdm(desc="scoring", total=query_count, initial=saved_count, unit="image") as progress:
        for batch in iterate_query_batches(task, queries):
            for query, labels in batch:
                target = to_device(labels, task.model.device)  # (H, W); it reaches only the metric
                episode_ids = task.episode_ids_by_query[query.sample]  # the support set that serves it in each run
                for name, predict in methods.items():
                    for episode_id, prediction in zip(episode_ids, predict(query, episode_ids)):
                        confusions[name][episode_id.run].add(target, prediction[0])
                scored_ids.add(query.sample.id)
            progress.update(len(batch))
            if len(scored_ids) >= min(saved_count + SAVE_INTERVAL, query_count):
                save_scores(task, confusions, scored_ids)
                saved_count = len(scored_ids)
    return confusions


def check_checkpoint(args: argparse.Namespace, model: EncoderDecoder) -> None:
    """Refuse a model that cannot be scored fairly, and fill in the flags that default to its values."""
    trained_on = model.trained_on
    if "fold" not in trained_on:
        raise InputError(f"{args.ckpt} is not a base model. Use a best.pt of train_base.py.")
    if not trained_on["novel"] and not args.novel:
        raise InputError(f"{args.ckpt} has no held-out classes. Name some with --novel, or train with --fold 0.")
    if args.fold not in (None, trained_on["fold"]):
        raise InputError(
            f"{args.ckpt} is of fold {trained_on['fold']}, so it has seen the novel classes of fold {args.fold}.\n"
            f"Use --fold {trained_on['fold']}, or run train_base.py --fold {args.fold} first."
        )
    args.fold = trained_on["fold"]
    runs.inherit_dataset(args, model)
    is_default = {"paper": True, "match": bool(model.matcher), "tokens": can_adapt("tokens", model.dec)}
    cli.set_missing_defaults(args, {"method": ",".join(name for name in is_default if is_default[name])})
    names = args.method.split(",")
    if not model.matcher:
        message = f"{args.ckpt} has no matcher. Its train_base.py command with --matcher --resume adds one."
        if "match" in names:
            raise InputError(message)
        print(message)
    for name in names:
        if not can_adapt(name, model.dec):
            raise InputError(f"--method {name} cannot adapt the {model.dec} decoder. Use paper or match.")


def find_labels(args: argparse.Namespace, model: EncoderDecoder, dataset: Dataset) -> tuple[list[int], list[int]]:
    """Return the dataset's labels for the model's classes, and for the novel ones."""
    if not args.novel:
        held_out = model.trained_on["novel"]
        available = [name for name in held_out if class_names.contains(dataset.classes[1:], name)]
        base, novel = data.split_classes(dataset, None, available)
        if not class_names.are_equal([dataset.classes[label] for label in base + novel], model.classes + held_out):
            raise InputError(f"{args.ckpt} was trained on other classes than this dataset's. Check --data and --root.")
        return base, novel
    leaked = [name for name in cli.parse_names(args.novel) if class_names.contains(model.classes, name)]
    if leaked:
        raise InputError(f"{args.ckpt} was trained on {', '.join(leaked)}, so that cannot be a novel class.")
    _, novel = data.split_classes(dataset, None, cli.parse_names(args.novel))
    dataset.classes = class_names.deduplicate(dataset.classes + model.classes[1:])  # other data may lack base classes
    return [0, *(class_names.index(dataset.classes, name) for name in model.classes[1:])], novel


def count_fallback_supports(episodes_by_run: list[list[data.Episode]], classes: list[str]) -> int:
    supports = [support for episodes in episodes_by_run for episode in episodes for support in episode.supports]
    fallback_classes = [classes[support.label] for support in supports if support.rank]
    if fallback_classes:
        print(
            f"{len(fallback_classes)} of {len(supports)} supports are fallbacks: too few images show just one novel "
            f"class, over {data.MIN_SUPPORT_PIXELS:,} pixels, for {', '.join(dict.fromkeys(fallback_classes))}"
        )
    return len(fallback_classes)


def format_scores(method: str, scores: dict[str, Any]) -> str:
    parts = []
    for key, std in scores["std"].items():
        parts.append(f"{key} {scores[key]:.1f}" if std is None else f"{key} {scores[key]:.1f} +- {std:.1f}")
    return f"{method}: {', '.join(parts)}"


def run_methods(task: Task, names: list[str], seconds: dict[str, float]) -> tuple[dict[str, Method], dict[str, Any]]:
    """Prepare and score each method, beside the base model. Add the time of both stages to `seconds`."""
    # Methods in one group share each query's encoding. Under a Mask Transformer the slow one comes last, alone.
    groups = [names]
    if can_adapt("tokens", task.model.dec) and "paper" in names and len(names) > 1:
        groups = [[name for name in names if name != "paper"], ["paper"]]
    seconds |= {"adapting": 0, "scoring": 0}
    methods: dict[str, Method] = {UNADAPTED: predict_unadapted}
    scores: dict[str, Any] = {}
    for group in groups:
        start_time = time.perf_counter()
        for name in group:
            methods[name] = prepare_paper(task) if name == "paper" else METHODS[name](task)
        seconds["adapting"] += time.perf_counter() - start_time

        start_time = time.perf_counter()
        confusions = evaluate(task, {name: method for name, method in methods.items() if name not in scores})
        for name, matrices in confusions.items():
            scores[name] = summarize_runs(matrices, task.dataset.classes, len(task.model.classes))
        seconds["scoring"] += time.perf_counter() - start_time
        if group is not groups[-1]:
            print("\n".join(format_scores(name, scores[name]) for name in group), flush=True)
    for name in scores.keys() & SCHEDULES.keys():
        scores[name]["lr"], scores[name]["steps"] = SCHEDULES[name](task)
    if "paper" in scores:
        scores["paper"] |= {"lr": task.lr or LR, "steps": task.steps or STEPS}
    return methods, scores


def run_protocol(
    args: argparse.Namespace,
    model: EncoderDecoder,
    dataset: Dataset,
    episodes_by_run: list[list[data.Episode]],
    base: list[int],
    novel: list[int],
    output_directory: OutputDirectory,
) -> dict[str, Any]:
    """Score every method on `episodes_by_run`, and write the results. `base` and `novel` are the dataset's labels."""
    novel_names = [dataset.classes[label] for label in novel]
    print(f"Fold {args.fold}, {args.shots}-shot: {', '.join(novel_names)}. On {runs.describe_hardware(model)}")
    if model.trained_on.get("novel_pixels") == "void":
        print("Novel pixels were void in base training, which told the model where the novel objects are.")
    protocol = runs.get_flag_values(args, ("ckpt", "fold", "shots", "runs", "queries", "seed")) | {
        "novel": novel_names,
        "base_training": {key: model.trained_on.get(key) for key in ("recipe", "novel_pixels")},
        "queries_scored": [sum(len(episode.queries) for episode in episodes) for episodes in episodes_by_run],
        "top_ups": count_fallback_supports(episodes_by_run, dataset.classes),
        "scoring": "one confusion matrix a run, at each image's original size; supports are validation images",
    }
    progress_directory = open_progress_directory(output_directory.path, Path(__file__))

    # The images that the episodes use, with the novel classes numbered after the model's
    start_time = time.perf_counter()
    all_episodes = [episode for episodes in episodes_by_run for episode in episodes]
    used = {sample for episode in all_episodes for sample in episode.queries}
    used |= {support.sample for episode in all_episodes for support in episode.supports}
    samples = [sample for sample in dataset.val if sample in used]
    classes = model.classes + novel_names
    lookup_table = build_label_lookup_table(base + novel)
    val_set = data.SegmentationDataset(samples, classes, model.get_resizer(), lookup_table, resize_labels=False)
    worker_count = cli.get_worker_count(args, model.device)
    val_set = cache_features(model, val_set, args.cache, worker_count)
    seconds = {"setup_and_encoding": time.perf_counter() - start_time}

    options = runs.get_flag_values(args, ("seed", "lr", "steps", "batch"))
    task = Task(model, val_set, episodes_by_run, novel, progress_directory, worker_count, **options)
    methods, scores = run_methods(task, args.method.split(","), seconds)
    unadapted = scores.pop(UNADAPTED)
    results = {
        "base_before": unadapted["base"],
        "methods": scores,
        "iou_before": {name: unadapted["iou"][name] for name in model.classes},
        **runs.describe_run(args, model, dataset, protocol, seconds),
        "supports": [[[x.sample.id for x in episode.supports] for episode in episodes] for episodes in episodes_by_run],
    }
    figure = draw_episode(task, methods, base + novel, dataset.classes)
    output_directory.write("predictions.png", encode_image(figure, "PNG"))
    output_directory.write(runs.RESULTS, encode_json(results))
    shutil.rmtree(progress_directory.parent)
    return results


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)

    # The base model
    source = "Checkpoint" if args.ckpt else "Checkpoint of the latest base run"
    args.ckpt = args.ckpt or runs.read_latest_checkpoint()
    print(f"{source}: {args.ckpt}")
    model = load_model(args.ckpt, args.weights, args.device, args.precision)
    model.freeze(model.decoder)
    check_checkpoint(args, model)

    # The dataset, and each run's episodes: a support set with the queries that it serves
    dataset = data.read_dataset_from_args(args, training=False)
    pixel_counts, dataset_digest = check_dataset(dataset, args.cache, training=False)
    base, novel = find_labels(args, model, dataset)
    check_no_overlap(model.trained_on["images"], model.trained_on.get("photos", []), dataset)
    pools = data.build_support_pools(dataset, pixel_counts, novel, args.shots)
    query_count = None if args.queries == "all" else args.queries
    episodes_by_run = [
        data.sample_episodes(dataset, pools, args.shots, query_count, args.seed, run) for run in range(args.runs)
    ]

    # Adaptation, evaluation and saving
    inputs_digest = compute_digest(Path(args.ckpt), dataset_digest, base, novel)
    if can_adapt("tokens", model.dec):  # 0.5 stored its scores under the name paper, so those runs must not match
        inputs_digest = compute_digest(inputs_digest, "tokens")
    name = f"{Path(args.ckpt).parent.name}-{args.shots}shot"
    with runs.open_run(args, name, inputs_digest, continue_unfinished=True) as output_directory:
        results = runs.read_results(output_directory)
        if not results:
            results = run_protocol(args, model, dataset, episodes_by_run, base, novel, output_directory)

    columns = {name: scores["iou"] for name, scores in results["methods"].items()}
    print(format_iou_table({UNADAPTED: results["iou_before"]} | columns))
    print(f"\nBase mIoU before adaptation: {results['base_before']:.1f}")
    for name, scores in results["methods"].items():
        print(format_scores(name, scores))
    print(f"results.json and predictions.png are in {output_directory.path}")
    return results


if __name__ == "__main__":
    cli.run_main(main, OUT_OF_MEMORY_HINT)
