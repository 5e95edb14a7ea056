"""Segment your images. With --support, it first fits your own classes to a few labeled images.

python predict.py examples/photos --support examples/labelled --out out/
"""

import argparse
import re
from pathlib import Path

from engine import cli, distributed, runs
from engine.output_directory import OutputDirectory
from engine.photos import flags
from engine.photos.distributed_map import use_all_cores
from engine.photos.formats import FORMATS, Finished, check_tools, parse_formats, update_formats, write_formats
from engine.photos.input_files import InputFiles
from engine.photos.journal import JournalCopy, open_journal
from engine.photos.outputs import HAS_TOOLS
from engine.photos.pipeline import predict_files, predict_shards
from engine.photos.review import write_contact_sheet
from engine.photos.supports import (
    Supports,
    fit_object_rules,
    fit_supports,
    print_rules,
    read_supports,
    set_object_width,
)
from engine.photos.tables import PixelSizes, write_areas, write_review
from engine.photos.tiffs import PixelSize, normalize_unit
from models.segmenter import checkpoint
from models.segmenter.files import InputError, compute_digest
from models.segmenter.images import print_unused_bands
from models.segmenter.model import Segmenter

MODEL_FILE = "model.pt"
OUT_OF_MEMORY_HINT = "Lower --workers or --size"


def parse_pixel_size(text: str) -> PixelSize:
    match = re.fullmatch(r"\s*([\d.]+(?:[eE][-+]?\d+)?)\s*([^\W\d_]+)\s*", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be a number and a unit, such as 0.65um, got {text}")
    return PixelSize(cli.parse_positive_float(match[1]), normalize_unit(match[2]))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("predict.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("photos", nargs="+", help="image files and directories")
    add("--support", type=cli.parse_path, action="append", help="masks, labelme, COCO or YOLO labels; may repeat")
    add("--only-new", action="store_true", help="drop the model's old classes; masks get the supports' own values")
    add("--quick", action="store_true", help="use the matcher alone, at the checkpoint's size; no pixel head")
    add("--format", type=parse_formats, default=[], help=f"also write any of {', '.join(FORMATS)}, as A,B")
    add("--pixel-size", type=parse_pixel_size, help="a pixel's side, such as 0.65um; default: what a TIFF states")
    add("--object-width", type=cli.parse_positive_float, help="of a typical object, in pixels; default: the supports'")
    cli.add_bands_flag(parser)
    flags.add_checkpoint_flags(parser)
    add("--out", type=cli.parse_path, help="default: a directory under runs/")
    flags.add_tile_flag(parser)
    add("--size", type=cli.parse_positive_int, help="of a resized image or tile; default: 1.5 times the checkpoint's")
    add("--seed", type=cli.parse_non_negative_int, default=0, help="of the pixel head's training")
    cli.add_void_flag(parser)
    cli.add_model_flags(parser)
    return parser.parse_args(argv)


def configure_model(
    model: Segmenter, supports: Supports | None, output_directory: OutputDirectory, args: argparse.Namespace
) -> None:
    """Apply the flags to `model`: its size, its supports' classes and its object rules."""
    saved = output_directory.path / MODEL_FILE
    if supports and saved.exists():
        if output_directory.is_modified_by_user(MODEL_FILE):
            raise InputError(f"{saved} is not the model that made the masks beside it. Move it, or change --out.")
        print(f"Resuming with {saved}")
        model.restore_checkpoint(checkpoint.read_checkpoint(saved))
        return
    if args.size:
        model.rescale(args.size)
        for group in model.added:
            group.zoom = 1
    if supports:
        fit_supports(model, supports, args)
        if HAS_TOOLS:
            fit_object_rules(model, supports)
    elif args.only_new:
        model.drop_base_classes()
    if args.object_width:
        set_object_width(model, args.object_width)
    if supports:
        output_directory.write(MODEL_FILE, model.serialize())


def compute_model_id(file: Path, tile: int | None, changes: tuple = ()) -> str:
    """Return a digest of all that the masks depend on, except the images."""
    return compute_digest(file, tile, changes)


def list_model_changes(args: argparse.Namespace, supports: Supports | None) -> tuple:
    extra_flags = tuple(flag for flag in (args.object_width, args.bands) if flag)
    if supports:
        fit_flags = args.only_new, args.size, args.quick, args.seed
        return supports.classes, supports.statistics.digest, *fit_flags, *extra_flags
    return (args.only_new, args.size, *extra_flags) if args.only_new or args.size or extra_flags else ()


def load_model(args: argparse.Namespace) -> Segmenter:
    with distributed.run_main_process_first():
        return Segmenter.load(flags.select_checkpoint(args), args.weights, args.device, args.precision)


def run_other_process(args: argparse.Namespace) -> Path:
    """Under torchrun, receive the main process's fitted model, and send it the outputs of a shard."""
    model = load_model(args)
    saved, with_probabilities = distributed.broadcast_object(None)
    model.restore_checkpoint(saved)
    predict_shards(model, model.build_batcher(args.tile, with_probabilities), args.workers)
    journal, pixel_sizes, formats = distributed.broadcast_object(None)
    write_formats(Finished(journal, model, pixel_sizes, args.workers), formats)
    return journal.path


def run_main_process(args: argparse.Namespace) -> Path:
    files = InputFiles(args.photos)
    check_tools(args.format)
    supports = read_supports(list(map(Path, args.support)), args.out, args.void) if args.support else None
    model = load_model(args)
    model.bands = args.bands or model.bands
    print_unused_bands(map(Path, files.paths), model.bands)
    if args.only_new and not supports and not model.added_names:
        raise InputError("--only-new would leave no class. Add some with --support DIR.")

    model_id = compute_model_id(flags.select_checkpoint(args), args.tile, list_model_changes(args, supports))
    journal = open_journal(args.out, f"predict-{files.root.name}", model_id)
    with journal:
        files.check_outside(journal.path)
        with use_all_cores():
            configure_model(model, supports, journal, args)
        if supports:  # so that --ckpt model.pt may add images to this directory
            journal.register_model(compute_model_id(journal.path / MODEL_FILE, args.tile))
        journal.write("classes.txt", "".join(f"{' '.join(name.splitlines())}\n" for name in model.classes).encode())
        print(f"{model.enc} + {model.dec}, {len(model.classes)} classes, on {runs.describe_hardware(model)}")
        print_rules(model)
        formats = update_formats(journal, args.format)
        with_probabilities = "probabilities" in formats
        pixel_size = args.pixel_size or journal.get_setting("pixel_size")
        journal.set_setting("pixel_size", pixel_size)
        if distributed.get_world_size() > 1:
            distributed.broadcast_object((model.pack_checkpoint(), with_probabilities))
        batcher = model.build_batcher(args.tile, with_probabilities)
        try:
            image_count, errors = predict_files(model, batcher, args.workers, files, journal)
        finally:
            pixel_sizes = PixelSizes((image for image, _ in journal.done()), pixel_size and PixelSize(*pixel_size))
            write_areas(journal, model.classes, pixel_sizes)
            write_review(journal)
        pixel_sizes.print_summary()
        write_contact_sheet(journal, model, args.workers)
        done_count = image_count - len(errors)
        if distributed.get_world_size() > 1:
            distributed.broadcast_object((JournalCopy(journal), pixel_sizes, formats))
        format_errors = write_formats(Finished(journal, model, pixel_sizes, args.workers), formats)
        errors += dict.fromkeys(format_errors)  # every format reports an invalid mask
    print(f"Masks for {done_count} images are in {journal.path}, with overlays, tables and a contact sheet.")
    if not HAS_TOOLS:
        print(f"Objects were not counted. {cli.TOOLS_HINT}")
    if errors:
        raise OSError(f"{len(errors)} of {image_count} images were not done:\n" + ".\n".join(errors) + ".")
    return journal.path


def main(argv: list[str] | None = None) -> Path:
    args = parse_args(argv)
    with distributed.init_distributed(args, trains=False):
        cli.set_missing_defaults(args, {"workers": cli.get_core_share()})
        return run_main_process(args) if distributed.is_main_process() else run_other_process(args)


if __name__ == "__main__":
    cli.run_main(main, OUT_OF_MEMORY_HINT, interrupt_hint="The same command resumes from here.")
