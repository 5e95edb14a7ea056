"""The few-shot paper's Table 1: train each of its eight models, score it at 1 and 5 shots, and draw the results.

With --fold all it gives a benchmark's row instead: a model's mean over the folds, beside the published ones.

python table.py --download
python table.py --preset reduced --root subset
python table.py --data coco --fold all
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import data
from engine import cli, runs
from engine.fewshot.methods import can_adapt, parse_methods
from engine.fewshot.report import ROWS, SHOTS, format_benchmark_report, format_report, read_finished_rows, write_figures
from engine.output_directory import OutputDirectory
from models.segmenter.files import compute_digest

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"recipe": "paper", "size": 448, "queries": 100, "runs": 5},
    "reduced": {"recipe": "fast", "size": 224, "queries": "all", "runs": 3},
}
SHARED_FLAGS = ("data", "root", "val_list", "void", "bands", "seed", "cache", "device", "precision", "workers")
TRAINING_FLAGS = ("train_list", "recipe", "size", "epochs", "batch")
SCORING_FLAGS = ("queries", "runs", "lr", "steps")
PER_ROW_FLAGS = ("rows", "epochs", "batch")  # may differ between the jobs that fill one table
DEFAULT_METHODS = "paper,match"
BENCHMARK_ROW = "dinov2-linear"
TIMEOUT_SECONDS = 120  # for a job with other rows that is writing the report


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("table.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="paper", help="reduced: 224 px, the fast recipe, 3 runs of one set")
    add("--rows", nargs="+", choices=ROWS, help=f"default: all; with --fold all, {BENCHMARK_ROW}")
    add("--method", type=parse_methods, default=DEFAULT_METHODS, help="as in gfss.py, with its defaults")
    add("--recipe", choices=("paper", "released", "fast"), help="default: the preset's")
    add("--size", type=cli.parse_positive_int, help="default: the preset's")
    add("--epochs", type=cli.parse_positive_int, help="of these rows' training; default: the recipe's")
    add("--batch", type=cli.parse_positive_int, help="of these rows' training; default: 8")
    add("--runs", type=cli.parse_positive_int, help="default: the preset's")
    add("--lr", type=cli.parse_positive_float, help="of adaptation; default: gfss.py's")
    add("--steps", type=cli.parse_positive_int, help="of adaptation; default: gfss.py's")
    cli.add_base_data_flags(parser, data.FEW_SHOT_DATASETS, folds=[*cli.FOLDS[:-1], "all"])
    cli.add_run_flags(parser)
    cli.add_hardware_flags(parser)
    args = runs.parse_run_args(parser, argv)
    cli.set_missing_defaults(args, {"rows": [BENCHMARK_ROW] if args.fold == "all" else list(ROWS)})
    cli.set_missing_defaults(args, PRESETS[args.preset] | {"root": cli.parse_path("datasets")})
    args.rows = [row for row in args.rows if select_methods(args.method, row)]
    if not args.rows:
        parser.error(
            f"no decoder of these rows has --method {args.method}: tokens needs a Mask Transformer, diam another"
        )
    return args


def run_script(name: str, flags: list[str]) -> None:
    """Run a script in its own process, so that each model starts with all of the device's memory."""
    status = subprocess.call([sys.executable, str(Path(__file__).with_name(name)), *flags])
    if status:
        sys.exit(status)


def select_methods(requested: str, row: str) -> list[str]:
    """Return those of the `requested` methods that the row's decoder has."""
    names = f"{requested},tokens" if requested == DEFAULT_METHODS else requested
    return [name for name in names.split(",") if can_adapt(name, row.partition("-")[2])]


def run_stage(args: argparse.Namespace, script: str, forwarded_flags: tuple[str, ...], **stage: object) -> None:
    flags = runs.get_flag_values(args, SHARED_FLAGS + forwarded_flags) | stage
    flags["bands"] = args.bands and ",".join(map(str, args.bands))
    words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value is not None]
    print(f"\n== {stage['out']} ==", flush=True)
    run_script(script, [*words, "--resume"])  # a finished stage only checks its flags and inputs


def run_row(args: argparse.Namespace, row: str, fold: str, directory: Path) -> None:
    enc, dec = row.split("-")
    run_stage(args, "train_base.py", TRAINING_FLAGS, enc=enc, dec=dec, fold=fold, out=directory / "base")
    methods = select_methods(args.method, row)
    for shots in SHOTS:
        ckpt = directory / "base" / "best.pt"
        out = directory / f"{shots}shot"
        run_stage(args, "gfss.py", SCORING_FLAGS, method=",".join(methods), ckpt=ckpt, fold=fold, shots=shots, out=out)


def main(argv: list[str] | None = None) -> Path:
    args = parse_args(argv)
    dataset = data.read_dataset_from_args(args)
    settings = argparse.Namespace(**{flag: value for flag, value in vars(args).items() if flag not in PER_ROW_FLAGS})
    images = compute_digest([sample.id for sample in dataset.train], [sample.id for sample in dataset.val])
    name = f"benchmark-{args.data}" if args.fold == "all" else f"table-{args.preset}"
    with runs.open_run(settings, name, images, continue_unfinished=True, timeout_seconds=TIMEOUT_SECONDS) as run:
        out = run.path
    folds = {args.fold: out}
    if args.fold == "all":
        folds = {str(fold): out / f"fold{fold}" for fold in range(len(dataset.folds))}

    with ExitStack() as locks:
        rows = list(dict.fromkeys(args.rows))
        for row, directory in product(rows, folds.values()):
            locks.enter_context(OutputDirectory(directory / row))
        for row in rows:
            for fold, directory in folds.items():
                run_row(args, row, fold, directory / row)
            with OutputDirectory(out, TIMEOUT_SECONDS) as output_directory:
                if args.fold == "all":
                    table = format_benchmark_report(list(folds.values()), args.data)
                else:
                    table = format_report(read_finished_rows(out))
                    write_figures(output_directory, dataset.classes)
                output_directory.write("table.md", table.encode())
    print(f"\n{table}\nThat is table.md, in {out}")
    return out


if __name__ == "__main__":
    cli.run_main(main)
