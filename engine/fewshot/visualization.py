"""predictions.png: the first episode's supports, a few of its queries, and each method's predictions."""

import numpy as np
from PIL import Image

from ..drawing import Legend, build_row, draw_sheet, draw_thumbnail
from .protocol import UNADAPTED, EpisodeId, Method, Task, iterate_query_batches

MIN_QUERY_COUNT = 5
SHARED_ROWS = ["Supports: the first of each class", "Queries", "Truth"]


def build_novel_legend(labels: list[int], classes: list[str], novel: list[int]) -> Legend:
    return [(label, f"{classes[label]} (novel)" if label in novel else classes[label]) for label in labels]


def draw_episode(task: Task, methods: dict[str, Method], dataset_labels: list[int], classes: list[str]) -> Image.Image:
    """`dataset_labels` maps the predicted labels to indices of `classes`, which select the colors."""
    episode_id = EpisodeId(0, 0)
    supports, queries = task.episodes[episode_id]
    support_row = []
    for sample, label, _ in supports[:: len(supports) // len(task.novel)]:
        support_row.append(draw_thumbnail(sample.load_image(), np.uint8(label) * (sample.load_labels() == label)))

    pixel_counts = {query: Image.fromarray(query.load_labels()).histogram() for query in queries}
    largest = [max(queries, key=lambda query: pixel_counts[query][label]) for label in task.novel]
    shown = list(dict.fromkeys(largest + queries))[: max(MIN_QUERY_COUNT, len(task.novel))]
    lookup_table = np.array(dataset_labels, np.uint8)
    columns = {}
    present = set(task.novel)
    for query, _ in (pair for batch in iterate_query_batches(task, shown) for pair in batch):
        predictions = [predict(query, [episode_id])[0][0].cpu().numpy() for predict in methods.values()]
        masks = [query.sample.load_labels(), *map(lookup_table.take, predictions)]
        image = query.sample.load_image()
        columns[query.sample] = [draw_thumbnail(image), *(draw_thumbnail(image, mask) for mask in masks)]
        present.update(np.unique(masks).tolist())

    titles = ["Before adaptation" if name == UNADAPTED else f"After: {name}" for name in methods]
    rows = list(map(build_row, SHARED_ROWS[1:] + titles, zip(*(columns[sample] for sample in shown))))
    legend = build_novel_legend([label for label in dataset_labels[1:] if label in present], classes, task.novel)
    return draw_sheet([build_row(SHARED_ROWS[0], support_row), *rows], legend)
