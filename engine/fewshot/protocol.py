"""What a few-shot method is given, and the saved progress and summary of its scores.

Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from data import Episode, SegmentationDataset, SupportSample
from models.segmenter.checkpoint import read_tensors, write_tensors
from models.segmenter.files import group_into_batches
from models.segmenter.layers import label_maps
from models.segmenter.network import EncoderDecoder, get_max_batch_size, to_device

from ..cache import iterate_feature_maps
from ..metric import ConfusionMatrix, compute_mean
from ..runs import compute_source_digest
from ..samples import Sample

UNADAPTED = "before"


class EpisodeId(NamedTuple):
    run: int
    episode: int  # its index in that run


@dataclass
class Task:
    model: EncoderDecoder  # the frozen base model
    dataset: SegmentationDataset  # the supports and queries; its labels are the model's classes, then the novel ones
    episodes_by_run: list[list[Episode]]
    novel: list[int]  # the novel classes' labels in the mask files
    progress_directory: Path  # for what a resumed run should not repeat
    worker_count: int = 0
    seed: int = 0
    lr: float | None = None  # for this and the next two, None selects the method's default
    steps: int | None = None
    batch: int | None = None

    @cached_property
    def episodes(self) -> dict[EpisodeId, Episode]:
        runs = enumerate(self.episodes_by_run)
        return {EpisodeId(run, index): episode for run, episodes in runs for index, episode in enumerate(episodes)}

    @cached_property
    def episode_ids_by_query(self) -> dict[Sample, list[EpisodeId]]:
        episode_ids = defaultdict(list)
        for episode_id, episode in self.episodes.items():
            for sample in episode.queries:
                episode_ids[sample].append(episode_id)
        return dict(episode_ids)

    @cached_property
    def indices(self) -> dict[Sample, int]:
        return {sample: index for index, sample in enumerate(self.dataset.samples)}

    @cached_property
    def max_grid(self) -> tuple[int, int]:
        """The largest height and width of any image's logits."""
        widths, heights = zip(*map(self.dataset.get_input_size, range(len(self.dataset))))
        return max(heights) // self.model.stride, max(widths) // self.model.stride

    def supports(self, episode_id: EpisodeId) -> list[SupportSample]:
        return self.episodes[episode_id].supports

    def load(self, support: SupportSample) -> tuple[list[Tensor], np.ndarray]:
        """Return its feature maps (1, C, h, w), and its labels: 0, the novel classes from 1, and IGNORE_INDEX."""
        inputs, labels = self.dataset[self.indices[support.sample]]
        inputs = to_device(inputs[None], self.model.device)
        lookup_table = np.zeros_like(self.dataset.lookup_table)
        lookup_table[self.dataset.lookup_table] = support.build_lookup_table(self.novel)
        feature_maps = [inputs] if self.dataset.is_encoded else self.model.encode(inputs)
        return feature_maps, lookup_table.take(labels.cpu().numpy())


@dataclass(eq=False)  # hashed by identity, so that a method can cache its work on one
class QueryBatch:
    """Queries that have one input size and the same episodes."""

    samples: list[Sample]
    maps: list[Tensor]  # (B, C, h, w) each
    embedded: Tensor  # (B, C, h, w): the input of the decoder's `classify`
    base_logits: Tensor  # (B, K, h, w)


class QueryImage(NamedTuple):
    """One query, with the work that all methods and runs share. Its tensors are its rows of `batch`'s."""

    sample: Sample
    size: tuple[int, ...]  # the image's original (H, W)
    maps: list[Tensor]
    embedded: Tensor
    base_logits: Tensor
    batch: QueryBatch
    batch_index: int


# Returns the query's label map (1, H, W) in each of the episodes, with the novel classes numbered after the base ones
Method = Callable[[QueryImage, list[EpisodeId]], list[Tensor]]


def predict_unadapted(query: QueryImage, episode_ids: list[EpisodeId]) -> list[Tensor]:
    return [label_maps(query.base_logits, query.size)] * len(episode_ids)


def iterate_query_batches(task: Task, samples: list[Sample]) -> Iterator[list[tuple[QueryImage, Tensor]]]:
    """Yield batches of (query, its labels (H, W)). A query holds nothing of its labels."""
    model = task.model
    dataset = task.dataset

    def get_batch_key(index: int) -> tuple:
        sample = dataset.samples[index]
        detail_size = dataset.resizer.compute_detail_size(*sample.size)
        return dataset.get_input_size(index), detail_size, *task.episode_ids_by_query[sample]

    def get_batch_size(index: int) -> int:
        return get_max_batch_size(model.device, dataset.get_input_size(index))

    batches = group_into_batches([task.indices[sample] for sample in samples], get_batch_key, get_batch_size)
    for indices, maps, labels in iterate_feature_maps(model, dataset, batches, task.worker_count):
        with model.autocast(model.device):
            embedded = model.decoder.embed(maps)
            logits = model.decoder.classify(embedded)
        batch = QueryBatch([dataset.samples[index] for index in indices], maps, embedded, logits)
        queries = []
        for index, sample in enumerate(batch.samples):
            row = slice(index, index + 1)
            size = sample.size[::-1]
            queries.append(QueryImage(sample, size, [x[row] for x in maps], embedded[row], logits[row], batch, index))
        yield list(zip(queries, labels))


def open_progress_directory(output_directory: Path, script: Path) -> Path:
    """Return the directory of this source code's saved progress. Progress that other code saved is deleted."""
    directory = output_directory / ".progress" / compute_source_digest(script)
    if directory.parent.exists() and not directory.exists():
        print("The code has changed since this run stopped, so it starts again.")
        shutil.rmtree(directory.parent)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_scores(task: Task, method_names: list[str]) -> tuple[dict[str, list[ConfusionMatrix]], set[str]]:
    """Return each method's confusion matrix in each run, as last saved, and the ids of the queries that they count."""
    device = task.model.device
    num_classes = len(task.dataset.classes)
    confusions = {name: [ConfusionMatrix(num_classes, device) for _ in task.episodes_by_run] for name in method_names}
    path = task.progress_directory / f"scores-{'-'.join(method_names)}.pt"
    if not path.exists():
        return confusions, set()
    counts, scored_ids = read_tensors(path)
    for name, matrices in confusions.items():
        for confusion, run_counts in zip(matrices, counts[name]):
            confusion.counts = run_counts.to(device)
    return confusions, set(scored_ids)


def save_scores(task: Task, confusions: dict[str, list[ConfusionMatrix]], scored_ids: set[str]) -> None:
    counts = {name: [confusion.counts.cpu() for confusion in matrices] for name, matrices in confusions.items()}
    write_tensors((counts, list(scored_ids)), task.progress_directory / f"scores-{'-'.join(confusions)}.pt")


def summarize_runs(confusions: list[ConfusionMatrix], names: list[str], base_count: int) -> dict[str, Any]:
    """Return the means and standard deviations over runs. `base_count` includes background, which is in no mean."""
    ious = [confusion.compute_iou() for confusion in confusions]
    runs = []
    for iou in ious:
        base = compute_mean(iou[1:base_count])
        novel = compute_mean(iou[base_count:])
        runs.append({"base": base, "novel": novel, "mean": compute_mean([base, novel])})
    columns = {key: [run[key] for run in runs] for key in runs[0]}
    return {key: compute_mean(column) for key, column in columns.items()} | {
        "std": {key: statistics.stdev(column) if len(column) > 1 else None for key, column in columns.items()},
        "runs": runs,
        "iou": {
            name: None if set(scores) == {None} else compute_mean(scores) for name, scores in zip(names, zip(*ious))
        },
    }
