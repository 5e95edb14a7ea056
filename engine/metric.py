"""IoU from one confusion matrix over all scored pixels."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from models.segmenter.files import InputError
from models.segmenter.masks import IGNORE_INDEX


class ConfusionMatrix:
    """Pixel counts, by true label (a row for every byte value) and prediction."""

    def __init__(self, num_classes: int, device: torch.device | str = "cpu") -> None:
        self.counts = torch.zeros(IGNORE_INDEX + 1, num_classes, dtype=torch.int64, device=device)

    def add(self, target: Tensor, prediction: Tensor) -> None:
        """Both are uint8 of one shape, on this matrix's device."""
        counts = self.counts.view(-1)
        cells = (target.int() * self.counts.shape[1] + prediction).flatten()
        if counts.is_cpu or counts.is_mps:  # integer histc is CUDA's
            counts += cells.bincount(minlength=len(counts))
        else:  # bincount would wait for the device
            counts += cells.histc(len(counts), 0, len(counts))

    def get_matrix(self) -> Tensor:
        num_classes = self.counts.shape[1]
        counts = self.counts.cpu()
        unknown = num_classes + counts[num_classes:IGNORE_INDEX].sum(1).nonzero().flatten()
        if len(unknown):
            raise InputError(f"a mask holds the label {int(unknown[0])}, and classes end at {num_classes - 1}.")
        return counts[:num_classes].double()

    def compute_iou(self) -> list[float | None]:
        """Return each class's IoU in percent, or None where it is neither present nor predicted."""
        matrix = self.get_matrix()
        return divide_in_percent(matrix.diag(), matrix.sum(0) + matrix.sum(1) - matrix.diag())

    def compute_precision(self) -> list[float | None]:
        matrix = self.get_matrix()
        return divide_in_percent(matrix.diag(), matrix.sum(0))

    def compute_recall(self) -> list[float | None]:
        matrix = self.get_matrix()
        return divide_in_percent(matrix.diag(), matrix.sum(1))

    def compute_metrics(self, classes: list[str]) -> dict[str, Any]:
        matrix = self.get_matrix()
        iou = self.compute_iou()
        accuracy = 100 * float(matrix.trace() / matrix.sum().clamp(min=1))
        return {"miou": compute_mean(iou), "pixel_accuracy": accuracy, "iou": dict(zip(classes, iou))}


def divide_in_percent(numerators: Tensor, denominators: Tensor) -> list[float | None]:
    pairs = zip(numerators.tolist(), denominators.tolist())
    return [100 * numerator / denominator if denominator else None for numerator, denominator in pairs]


def compute_mean(scores: Iterable[float | None]) -> float:
    """Return the mean of the `scores` that are not None, or 0 if there is none."""
    present = [score for score in scores if score is not None]
    return fmean(present) if present else 0.0


def format_iou_table(columns: dict[str, dict[str, float | None]]) -> str:
    """Format `columns`, each of scores by class name, with a row for each class of the last column."""
    names = list(columns.values())[-1]
    width = max(map(len, names))
    lines = [" " * width + "".join(f"{title:>10}" for title in columns)]
    for name in names:
        scores = (column.get(name) for column in columns.values())
        lines.append(f"{name:{width}}" + "".join(f"{'-':>10}" if iou is None else f"{iou:10.1f}" for iou in scores))
    return "\n".join(lines)
