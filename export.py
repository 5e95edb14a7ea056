"""Write a model as one ONNX file, from images to masks: preprocessing, encoder, decoder and added classes.

python export.py --ckpt out/model.pt --shape 600 800 --out fruits.onnx
"""

import argparse
import json
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from engine import cli
from engine.output_directory import check_output_file
from engine.photos import flags
from models.segmenter.files import InputError, open_atomic
from models.segmenter.fixed_size import FixedSize
from models.segmenter.model import Segmenter

PRODUCER = "segshot"
MAX_PIXELS = 2**26
EXAMPLE_BATCH = 2  # a batch of 1 would be taken for a constant


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("export.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--shape", type=cli.parse_positive_int, nargs=2, metavar=("H", "W"), required=True, help="of its inputs")
    add("--out", type=cli.parse_path, required=True, help="the .onnx file")
    add("--weights", type=cli.parse_path, help="a local file of the encoder's pretrained weights")
    flags.add_checkpoint_flags(parser)
    flags.add_tile_flag(parser)
    args = parser.parse_args(argv)
    if args.shape[0] * args.shape[1] > MAX_PIXELS:
        parser.error(f"--shape is past the limit of {MAX_PIXELS:,} pixels")
    return args


def is_export(path: Path) -> bool:
    import onnx

    with suppress(Exception):  # protobuf has errors of its own
        return onnx.load_model_from_string(path.read_bytes()).producer_name == PRODUCER
    return False


def build_onnx_translations() -> dict[Any, Any]:
    """Replace the exporter's sequence and narrow-integer operators, which TensorRT does not support."""
    from onnxscript import opset18 as op

    def split_with_sizes(x: Any, sizes: list[int], dim: int = 0) -> list[Any]:
        return [op.Slice(x, [start], [end], [dim]) for start, end in pairwise([0, *accumulate(sizes)])]

    def split(x: Any, size: int, dim: int = 0) -> list[Any]:
        return [op.Slice(x, [start], [start + size], [dim]) for start in range(0, x.shape[dim], size)]

    def eye(n: int, **_: object) -> Any:
        return op.EyeLike(op.ConstantOfShape([n, n]))

    aten = torch.ops.aten
    return {aten.split_with_sizes.default: split_with_sizes, aten.split.Tensor: split, aten.eye.default: eye}


def convert_to_onnx(model: Segmenter, height: int, width: int, tile: int | None) -> Any:
    inputs = {"image": torch.zeros(EXAMPLE_BATCH, height, width, 3, dtype=torch.uint8)}
    if model.band_count:
        inputs["bands"] = torch.zeros(EXAMPLE_BATCH, height, width, model.band_count)
    try:
        program = torch.onnx.export(
            FixedSize(model, (width, height), tile).eval().requires_grad_(False),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["labels", "confidence"],
            dynamic_shapes=({0: torch.export.Dim("batch")},) * len(inputs),
            optimize=False,  # it would take most of the time, and runtimes do the same as they load a file
            custom_translation_table=build_onnx_translations(),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"{model.enc} + {model.dec} cannot be exported at this --shape ({cause}).") from error
    assert program
    program.model.producer_name = PRODUCER
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    for node in program.model.graph.all_nodes():  # the exporter's notes hold this machine's paths
        node.metadata_props.clear()
    return program.model_proto


def main(argv: list[str] | None = None) -> Path:
    args = parse_args(argv)
    out = Path(args.out)
    torch.fx.config.do_not_emit_stack_traces = True  # the exporter spends a tenth of its time recording them
    build_onnx_translations()  # fails now if onnxscript is missing
    check_output_file(out, "--out", is_export)
    model = Segmenter.load(flags.select_checkpoint(args), args.weights, "cpu", "fp32")
    height, width = args.shape
    print(f"Exporting {model.enc} + {model.dec}, {len(model.classes)} classes, for images of {width}x{height}")
    content = convert_to_onnx(model, height, width, args.tile).SerializeToString()
    with open_atomic(out) as file:
        file.write(content)
    inputs = f"image (B, {height}, {width}, 3)"
    if model.band_count:
        inputs += f" and bands (B, {height}, {width}, {model.band_count})"
    print(f"Wrote {out}, {len(content) / 1e6:.0f} MB: {inputs} in, labels and confidence out.")
    return out


if __name__ == "__main__":
    cli.run_main(main, "Lower --shape", interrupt_hint="Nothing was written.")
