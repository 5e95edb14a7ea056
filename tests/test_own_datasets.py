"""Users' own datasets in the benchmarks' layouts and in nested ones, and their own weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import data
import table
from engine.checks import check_no_overlap, compute_image_digests
from engine.labels.formats import read_split_directories
from models import Segmenter, resnet, swin, vit
from models.segmenter.checkpoint import read_checkpoint
from tests.helpers import get_losses, write_ade20k, write_cityscapes, write_files, write_geotiff, write_voc

LAYOUTS = {"voc": write_voc, "ade20k": write_ade20k, "cityscapes": write_cityscapes}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("file_name", "text"),
    [("classes.txt", "background\ndisc\ncar"), ("labelmap.txt", "# label:color\nbackground:0,0,0::\ndisc:128,0,0::")],
)
def test_own_classes_in_a_benchmarks_layout_are_refused_by_their_list(name, file_name, text):
    write_files({file_name: text}, LAYOUTS[name](Path("own")))
    with pytest.raises(ValueError, match=f"{file_name} does not list the benchmark's classes"):
        data.read_dataset(name, "own")


def test_list_of_the_benchmarks_own_classes_is_accepted():
    voc_names = ["__ignore__", "_background_", *data.VOC_CLASSES[1:-1], "TV/monitor"]
    for name, names in {
        "voc": voc_names,
        "cityscapes": ["unlabeled", "ego vehicle", *data.CITYSCAPES_CLASSES.values()],
    }.items():
        write_files({"labels.txt": "\r\n".join(names)}, LAYOUTS[name](Path(name)))
        assert len(data.read_dataset(name, name).classes) in (19, 21)
    write_files({"labels.txt": "\n".join([*voc_names, "zebra"])}, "voc")
    with pytest.raises(ValueError, match=r"labels\.txt"):
        data.read_dataset("voc", "voc")


@pytest.mark.parametrize(
    ("images", "masks", "splits"),
    [
        ("images", "masks", "train val"),
        ("images", "annotations", "training validation"),
        ("img_dir", "ann_dir", "train val"),
    ],
)
def test_splits_inside_the_image_and_mask_directories(custom_dataset, images, masks, splits):
    for source, split in zip(("train", "val"), splits.split()):
        shutil.copytree(custom_dataset / source / "images", Path("nested", images, split))
        shutil.copytree(custom_dataset / source / "masks", Path("nested", masks, split))
    shutil.copy(custom_dataset / "classes.txt", "nested")
    for split in ("train", "val"):
        actual, expected = (data.build_dataset("folder", root, split) for root in ("nested", custom_dataset))
        torch.testing.assert_close(list(actual), list(expected))
        assert actual.classes == expected.classes


@pytest.mark.parametrize("value", ["3", "[]", '["a"]'])
def test_yolo_directory_with_an_unrelated_json_file(value):
    text = f'{{"images": {value}, "annotations": {value}, "categories": {value}}}'
    files = {"images/a.png": Image.new("RGB", (9, 9)), "labels/a.txt": "0 0 0 1 0 1 1", "data.yaml": "names: [disc]"}
    assert read_split_directories([write_files(files | {"counts.json": text})]).classes == ["background", "disc"]


def test_copy_in_another_format_is_reported_in_a_benchmarks_layout(capsys):
    root = write_ade20k(Path("own"))
    Image.open(root / "images/training/a.jpg").save(root / "images/validation/a.bmp")
    (root / "images/validation/a.jpg").unlink()
    dataset = data.read_dataset("ade20k", root)
    check_no_overlap(["training/a"], compute_image_digests(dataset.train, dataset), dataset)
    assert "validation/a (the same image as training/a)" in capsys.readouterr().out


def test_training_takes_bands_and_the_checkpoint_keeps_them(
    run_train_base, run_gfss, run_ssformer, custom_dataset, capsys
):
    flags = f"--data folder --root {custom_dataset}"
    expected = get_losses(run_train_base(f"{flags} --no-matcher")), run_gfss()["methods"]
    for path in list(custom_dataset.glob("*/images/*.png")):
        pixels = np.array(Image.open(path))
        write_geotiff(path.with_suffix(".tif"), np.dstack([pixels[..., ::-1][..., :2], pixels]))
        path.unlink()
    assert (
        get_losses(run_train_base(f"{flags} --no-matcher")) != expected[0] and "1,2,3 serve" in capsys.readouterr().out
    )
    assert (
        get_losses(run_train_base(f"{flags} --no-matcher --bands 3,4,5 --out run")),
        run_gfss()["methods"],
    ) == expected
    run_train_base(f"{flags} --no-matcher --bands 3,4,5 --out run --resume")
    run_ssformer(f"{flags} --steps 1 --bands 5,4,3 --out swin")
    assert [Segmenter.load(f"{name}/best.pt").bands for name in ("run", "swin")] == [(3, 4, 5), (5, 4, 3)]


def test_table_drops_the_methods_that_a_row_lacks(capsys):
    assert [table.select_methods("paper,diam,tokens", row) for row in ("dino-mask", "dino-linear")] == [
        ["paper", "tokens"],
        ["paper", "diam"],
    ]
    assert table.parse_args(["--method", "tokens"]).rows == ["dino-mask", "dinov2-mask"]
    with pytest.raises(SystemExit):
        table.parse_args(["--rows", "dinov2-mask", "--method", "diam"])
    assert "--method diam" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["teacher", "state_dict"])
def test_vit_that_was_trained_at_another_size_gives_its_own_features(monkeypatch, layout):
    monkeypatch.setitem(vit.SIZES, "dinov2", vit.Size("", 64, 4))
    reference = timm.create_model(
        "vit_small_patch14_dinov2", img_size=56, embed_dim=64, depth=4, num_heads=1, init_values=1.0
    )
    state = reference.eval().state_dict()
    if layout == "teacher":  # two chunks, in which a block keeps its index
        chunked = {key: f"blocks.{int(key[7]) // 2}.{key[7:]}" for key in state if key.startswith("blocks.")}
        state = {f"backbone.{chunked.get(key, key)}": x for key, x in state.items()} | {"dino_head.bias": torch.ones(1)}
    torch.save({layout: state}, "weights.pth")
    images = torch.randn(1, 3, 56, 56)
    expected = reference.forward_features(images)[:, 1:]
    Segmenter("dinov2", "linear", ["a"], weights="weights.pth", train_encoder=True).save("tuned.pt")
    for encoder in (vit.vit("dinov2", "weights.pth"), Segmenter.load("tuned.pt", device="cpu").encoder):
        torch.testing.assert_close(encoder(images)[0].flatten(2).mT, expected, atol=1e-4, rtol=0)


def test_weights_of_another_kind_are_reported_without_advice_to_download(base_checkpoint):
    torch.save({"embeddings.cls_token": torch.ones(1)}, "transformers.pth")
    for load, name, path, message in (
        (vit.vit, "dinov2", "transformers.pth", "transformers' layout"),
        (vit.vit, "dinov2", base_checkpoint, "is a segshot checkpoint.*--init"),
        (swin.swin, "swin-t", base_checkpoint, "--init"),
        (resnet.resnet, "resnet34", base_checkpoint, "--init"),
    ):
        with pytest.raises(OSError, match=f"(?s){message}") as raised:
            load(name, path)
        assert "ownload" not in str(raised.value).replace(str(path), "")


@pytest.mark.parametrize(("load", "name"), [(vit.vit, "dinov2"), (swin.swin, "swin-t"), (resnet.resnet, "resnet34")])
def test_truncated_download_is_downloaded_again(tiny_resnet, monkeypatch, load, name):
    expected = load(name).state_dict()
    contents = {path: path.read_bytes() for path in Path(torch.hub.get_dir(), "checkpoints").iterdir()}
    for path, content in contents.items():
        path.write_bytes(content[:-100])
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda _, file: None)  # cut short again
    with pytest.raises(OSError, match=r"(?s)cannot download https.*--weights"):
        load(name)
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda _, file: Path(file).write_bytes(contents[Path(file)]))
    torch.testing.assert_close(load(name).state_dict(), expected)


def test_error_in_reading_a_checkpoint_keeps_its_cause(base_checkpoint, monkeypatch):
    def fail_with(error):
        def load(*_, **__):
            raise error

        monkeypatch.setattr(torch, "load", load)

    for error in (PermissionError(13, "Permission denied", str(base_checkpoint)), MemoryError()):
        fail_with(error)
        with pytest.raises(type(error)):
            read_checkpoint(base_checkpoint)
    fail_with(RuntimeError("not enough memory"))
    with pytest.raises(ValueError, match="not enough memory"):
        read_checkpoint(base_checkpoint)
