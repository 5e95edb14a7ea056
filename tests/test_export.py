import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto as Type
from PIL import Image

import export
from models import Segmenter
from models.segmenter.fixed_size import FixedSize, Resize
from models.segmenter.network import Resizer, normalize_images
from tests.helpers import ROOT, make_synthetic_sample, make_synthetic_supports, perturb_parameters

pytestmark = pytest.mark.usefixtures("short_graph")


def make_images(size, count=3):
    return [make_synthetic_sample(i, np.random.default_rng(i), size)[0] for i in range(count)]


def assert_same_masks(model, run, size, tile=None):
    images = make_images(size)
    labels, confidence = map(np.asarray, run(np.stack(images)))
    expected = np.array([segmentation[:2] for segmentation in model.segment_images(images, tile)])
    assert labels.dtype == np.uint8 and len(np.unique(expected[:, 0])) > 1
    assert np.mean(labels == expected[:, 0]) >= 0.995
    assert np.abs(confidence - expected[:, 1] / 255).mean() < 0.005


def check_export(model, size):
    model.save("model.pt")
    export.main(f"--ckpt model.pt --shape {size[1]} {size[0]} --out model.onnx".split())
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert_same_masks(model, lambda x: session.run(["labels", "confidence"], {"image": x}), size)
    assert session.run(None, {"image": np.stack(make_images(size, 1))})[0].shape == (1, *size[::-1])
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
    assert not [node.op_type for node in graph.node if "Sequence" in node.op_type]  # TensorRT's limits
    narrow = {x.name for x in graph.value_info if x.type.tensor_type.elem_type in (Type.UINT8, Type.INT16)}
    assert narrow <= {"image", "labels"}
    assert {node.op_type for node in graph.node if "image" in node.input} <= {"Cast", "Shape"}
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("kernel", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
@pytest.mark.parametrize("size", [(31, 17), (140, 33), (1100, 9)])
def test_resize_matches_pillow_within_one_level(size, kernel):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = normalize_images(torch.tensor(np.array(Image.fromarray(pixels).resize((56, 42), kernel))))
    difference = (
        Resize(size, (56, 42), Resizer(56, 56 if kernel == Image.Resampling.BILINEAR else None))(
            torch.from_numpy(pixels)[None]
        )
        - expected
    ).abs()
    assert difference.max() < 0.04 and difference.mean() < 0.003


@pytest.mark.parametrize(("size", "tile"), [((300, 200), None), ((300, 200), 120), ((600, 50), None)])
def test_fixed_size_module_equals_predict_with_and_without_tiles(model, size, tile):
    model.add_classes(*make_synthetic_supports([0, 1, 5, 6], [1, 2]), ["a", "b"], quick=True)
    with torch.no_grad():
        assert_same_masks(model, lambda x: FixedSize(model, size, tile)(torch.from_numpy(x)), size, tile)


def test_pixel_head_and_tiled_classes_run_in_onnxruntime(model):
    model.add_classes(*make_synthetic_supports([0, 5, 10], [1]), ["caf\u00e9"])
    model.add_classes(*make_synthetic_supports([1, 6], [2]), ["b"], tile=70, quick=True)
    model.add_classes(
        *make_synthetic_supports([1, 6], [2]), ["caf\u00e9"], tile=70
    )  # which passes decide this class is in the graph
    assert len(model.added) == 3
    assert model.added[0].head and model.added[1].tile
    check_export(model, (130, 90))


@pytest.mark.parametrize("dec", ["mlp", "upernet"])
def test_ssformer_runs_in_onnxruntime(run_ssformer, custom_dataset, monkeypatch, dec):
    monkeypatch.setattr("models.segmenter.layers.MAX_CHUNK_SCORES", 8 * 150 * 60)  # two chunks of rows
    run_ssformer(f"--dec {dec} --data folder --root {custom_dataset} --steps 12 --lr 3e-3 --eval-every 12 --out run")
    check_export(Segmenter.load("run/best.pt", None, "cpu", "fp32"), (150, 101))


def test_export_never_replaces_a_foreign_file(tiny_models):
    perturb_parameters(Segmenter("dinov2", "mask", ["a", "b"], 56)).save("model.pt")
    for name in ("model.pt", "."):
        with pytest.raises(FileExistsError, match="not an earlier export"):
            export.main(f"--ckpt model.pt --shape 9 9 --out {name}".split())
    assert export.is_export(export.main(["--ckpt", "model.pt", "--shape", "9", "9", "--out", "model.onnx"]))
