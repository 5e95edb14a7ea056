"""table.py's report of the finished runs in its directory: Markdown tables, a chart and figures."""

from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from models.segmenter.images import read_image

from .. import drawing
from ..charts import write_chart
from ..drawing import encode_image
from ..files import read_json
from ..output_directory import OutputDirectory
from .visualization import SHARED_ROWS, build_novel_legend

ROWS = {
    "resnet34-linear": "ResNet-34 + linear",
    "resnet34-upernet": "ResNet-34 + UPerNet",
    "resnet50-linear": "ResNet-50 + linear",
    "resnet50-upernet": "ResNet-50 + UPerNet",
    "dino-linear": "DINO + linear",
    "dino-mask": "DINO + Mask Transformer",
    "dinov2-linear": "DINOv2 + linear",
    "dinov2-mask": "DINOv2 + Mask Transformer",
}
SHOTS = {1: "1 shot", 5: "5 shots"}
EARLY_FRACTION = 0.6  # a run has converged if by this fraction of its steps
CONVERGED_FRACTION = 0.95  # it had this fraction of its best mIoU
UNCONVERGED = (
    f"† Not converged: after {EARLY_FRACTION:.0%} of its steps "
    f"it had under {CONVERGED_FRACTION:.0%} of its best validation mIoU."
)

# Base and novel mIoU at 1 shot, then at 5, as the mean over folds, with a ResNet-50
PUBLISHED = {
    "voc": (
        "PASCAL-5i",
        {"DIaM": (70.9, 35.1, 70.9, 55.3), "BCM": (71.2, 41.1, 71.2, 55.4), "POP": (73.8, 36.7, 74.7, 56.6)},
    ),
    "voc10": ("PASCAL-10i", {"DIaM": (70.3, 31.3, 70.3, 51.9), "BCM": (70.1, 36.0, 70.1, 53.5)}),
    "coco": ("COCO-20i", {"DIaM": (48.3, 17.2, 48.4, 28.7), "BCM": (49.4, 18.3, 49.9, 30.6)}),
}


class TableRow(NamedTuple):
    title: str
    directory: Path
    training: dict[str, Any]
    few_shot: dict[int, dict[str, Any]]

    @property
    def methods(self) -> list[str]:
        """The methods that have scores at every shot count."""
        by_shots = [results["methods"] for results in self.few_shot.values()]
        return [name for name in by_shots[0] if all(name in methods for methods in by_shots)]


def has_converged(log: list[dict[str, float]]) -> bool:
    scores = {entry["step"]: entry["miou"] for entry in log if "miou" in entry}
    early = [miou for step, miou in scores.items() if step <= EARLY_FRACTION * max(scores)]
    return max(early, default=0) > CONVERGED_FRACTION * max(scores.values())


def read_results(file: Path) -> dict[str, Any]:
    """Read results.json, and migrate 0.5's method names under a Mask Transformer to today's."""
    results = read_json(file)
    protocol = results["protocol"]
    if protocol["dec"] == "mask" and "steps" in protocol and "base_training" in protocol:
        renamed = {"paper": "tokens", "released": "paper"}
        results["methods"] = {renamed.get(name, name): scores for name, scores in results["methods"].items()}
    return results


def read_finished_rows(output_directory: Path) -> list[TableRow]:
    rows = []
    for name, title in ROWS.items():
        stages = ("base", *(f"{shots}shot" for shots in SHOTS))
        files = [output_directory / name / stage / "results.json" for stage in stages]
        if all(map(Path.exists, files)):
            training, *few_shot = map(read_results, files)
            mark = "" if has_converged(training["log"]) else " †"
            rows.append(TableRow(title + mark, output_directory / name, training, dict(zip(SHOTS, few_shot))))
    return rows


def format_table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def list_methods(rows: list[TableRow]) -> list[str]:
    return list(dict.fromkeys(method for row in rows for method in row.methods))


def describe_protocol(rows: list[TableRow]) -> str:
    base = rows[0].training["protocol"]
    protocol = rows[0].few_shot[1]["protocol"]
    text = (
        f"{base['dataset']}, {base['train_images']} training and {base['val_images']} validation images, "
        f"{base['size']} px, the {base['recipe']} recipe. Means and standard deviations of "
        f"{protocol['runs']} runs, in which a support set serves {protocol['queries']} queries."
    )
    if base.get("novel_pixels") == "void":
        text += " Novel pixels were void in base training."
    by_decoder = {row.title.removesuffix(" †").partition(" + ")[2]: row.few_shot[1]["methods"] for row in rows}
    for decoder, methods in by_decoder.items():
        for name, scores in methods.items():
            if scores.get("lr"):
                text += f" `{name}` adapts the {decoder} decoder in {scores['steps']} steps at {scores['lr']}."
    return text


def format_report(rows: list[TableRow]) -> str:
    def format_score(scores: dict[str, Any], key: str) -> str:
        std = scores["std"][key]
        return f"{scores[key]:.1f}" if std is None else f"{scores[key]:.1f} ± {std:.1f}"

    parts = [f"Fold {rows[0].training['protocol']['fold']}. {describe_protocol(rows)}"]
    lines = []
    for title, _, training, few_shot in rows:
        epochs = sum("miou" in entry for entry in training["log"])
        hardware = training["timings"]["hardware"]
        lines.append([title, str(epochs), f"{training['miou']:.1f}", f"{few_shot[1]['base_before']:.1f}", hardware])
    parts += ["## Base training", format_table(["Model", "Epochs", "mIoU with background", "Base", "Hardware"], lines)]
    columns = list(product(SHOTS, ("base", "novel", "mean")))
    for method in list_methods(rows):
        scored = [row for row in rows if method in row.methods]
        lines = [
            [row.title, *(format_score(row.few_shot[n]["methods"][method], key) for n, key in columns)]
            for row in scored
        ]
        parts += [f"## `{method}`", format_table(["Model", *(f"{SHOTS[n]}: {key}" for n, key in columns)], lines)]
    return "\n\n".join([*parts, UNCONVERGED]) + "\n"


def draw_chart(rows: list[TableRow], figure: Any) -> None:
    """Draw a panel for base and for novel mIoU at each shot count, with a bar for each model and method."""
    panels = list(product(SHOTS, ("base", "novel")))
    methods = list_methods(rows)
    thickness = 0.8 / len(methods)
    for axes, (shots, key) in zip(figure.subplots(1, len(panels), sharey=True), panels):
        for index, method in enumerate(methods):
            scored = [row_index for row_index, row in enumerate(rows) if method in row.methods]
            mious = [rows[row_index].few_shot[shots]["methods"][method][key] for row_index in scored]
            bars = axes.barh(np.array(scored) + index * thickness, mious, thickness, label=method)
            axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set(title=f"{key.capitalize()} mIoU, {SHOTS[shots]}", xlim=(0, 100))
    axes.set_yticks(np.arange(len(rows)) + (len(methods) - 1) * thickness / 2, [row.title for row in rows])
    axes.invert_yaxis()
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(methods), title="† not converged")


def read_sheet(path: Path) -> list[list[Image.Image]]:
    """Return the thumbnails of a saved sheet, row by row."""
    figure = read_image(path)
    width, height = drawing.THUMBNAIL_SIZE
    lefts = range(drawing.MARGIN, figure.width, drawing.COLUMN_WIDTH)
    tops = range(drawing.LINE_HEIGHT, figure.height - height, drawing.ROW_HEIGHT)
    return [[figure.crop((left, top, left + width, top + height)) for left in lefts] for top in tops]


def draw_comparisons(rows: list[TableRow], shots: int, classes: list[str]) -> dict[str, Image.Image]:
    """Return the paper's Figures 2 and 3 by file name, assembled from each model's predictions.png."""
    saved = [read_sheet(row.directory / f"{shots}shot" / "predictions.png") for row in rows]
    novel = [classes.index(name) for name in rows[0].few_shot[shots]["protocol"]["novel"]]
    legend = build_novel_legend(list(range(1, len(classes))), classes, novel)
    shared = [drawing.build_row(title, thumbnails) for title, thumbnails in zip(SHARED_ROWS, saved[0])]
    figures = {}
    for method in list_methods(rows):
        models = []
        for row, thumbnails in zip(rows, saved):
            if method in row.methods:
                index = len(shared) + 1 + list(row.few_shot[shots]["methods"]).index(method)  # after the base model's
                models.append(drawing.build_row(row.title.replace("†", "(not converged)"), thumbnails[index]))
        figures[f"{shots}shot-{method}.png"] = drawing.draw_sheet(shared + models, legend)
    return figures


def write_figures(output_directory: OutputDirectory, classes: list[str]) -> None:
    rows = read_finished_rows(output_directory.path)
    write_chart(output_directory, "chart.png", (13, 1.5 + 0.5 * len(rows)), partial(draw_chart, rows))
    for shots in SHOTS:
        for name, figure in draw_comparisons(rows, shots, classes).items():
            output_directory.write(name, encode_image(figure, "PNG"))


def format_fold_mean(folds: list[dict[str, Any]], key: str) -> str:
    """Format the mean and standard deviation over runs, where run i is the mean of each fold's run i."""
    runs = [fmean(run[key] for run in same) for same in zip(*(fold["runs"] for fold in folds))]
    return f"{fmean(runs):.1f} ± {stdev(runs):.1f}" if len(runs) > 1 else f"{runs[0]:.1f}"


def format_model_rows(folds: list[TableRow]) -> list[list[str]]:
    title = max(row.title for row in folds)  # the one with †, if any fold has not converged
    lines = []
    for method in (name for name in folds[0].methods if all(name in row.methods for row in folds)):
        for shots in SHOTS:
            scores = [row.few_shot[shots]["methods"][method] for row in folds]
            each = [f"{fold['base']:.1f} / {fold['novel']:.1f}" for fold in scores]
            means = [format_fold_mean(scores, key) for key in ("base", "novel", "mean")]
            lines.append([title, f"`{method}`", str(shots), *each, *means])
    return lines


def format_benchmark_report(fold_directories: list[Path], data: str) -> str:
    """Report the models that have finished every fold."""
    by_fold = [{row.directory.name: row for row in read_finished_rows(directory)} for directory in fold_directories]
    models = [[rows[name] for rows in by_fold] for name in by_fold[0] if all(name in rows for rows in by_fold)]
    header = ["Model", "Method", "Shots", *(f"Fold {fold}" for fold in range(len(by_fold))), "Base", "Novel", "Mean"]
    lines = [line for folds in models for line in format_model_rows(folds)]
    protocol = describe_protocol([folds[0] for folds in models])
    parts = ["## Ours", protocol, "A fold's cell is base / novel mIoU.", format_table(header, lines)]
    if any("†" in line[0] for line in lines):
        parts.append(UNCONVERGED)
    if data in PUBLISHED:
        name, methods = PUBLISHED[data]
        header = ["Method", *(f"{title}: {key}" for title in SHOTS.values() for key in ("base", "novel"))]
        lines = [[method, *map(str, scores)] for method, scores in methods.items()]
        parts += ["## Published", f"On the whole of {name}, with a ResNet-50, over all folds."]
        parts.append(format_table(header, lines))
    return "\n\n".join(parts) + "\n"
