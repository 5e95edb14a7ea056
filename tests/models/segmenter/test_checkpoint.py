import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from engine import demo
from models import Segmenter, vit
from models.matcher import Matcher
from models.segmenter.checkpoint import FORMAT
from models.segmenter.files import compute_pixel_digest
from tests.helpers import ROOT, TINY, compute_iou, load_or_skip, save_weights
from tests.test_bands import make_sample


def test_incompatible_checkpoints_are_refused(tiny_models):
    Segmenter("dinov2", "linear", ["a", "b"]).save("model.pt")
    with pytest.raises(ValueError, match="other dinov2 weights"):
        Segmenter.load("model.pt", weights=save_weights(vit.ViT(TINY["dinov2"]), Path("other.safetensors")))
    torch.save(torch.load("model.pt") | {"segshot_format": FORMAT + 1}, "newer.pt")
    with pytest.raises(ValueError, match="Update segshot"):
        Segmenter.load("newer.pt")
    Path("cut.pt").write_bytes(Path("model.pt").read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        Segmenter.load("cut.pt")


def test_stored_checkpoint_of_format_1_loads():
    """Trained on the demo scenes. Never regenerate it: add a file for each new format."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests" / "stored" / "format1.pt")
    image, target = demo.generate_scene(np.random.default_rng(1), first_label=5)
    names = np.array(model.classes)[np.array(model.predict(image))]
    assert (names[target == 5] == "hexagon").mean() > 0.85
    assert (names[target == 0] == "background").mean() > 0.85
    assert (model.size, model.trained_on["fold"], model.trained_on["novel"]) == (224, "0", ["disc", "triangle"])


def test_stored_checkpoint_of_format_2_loads():
    """The same, with a matcher, and with "disc" added from one scene."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests" / "stored" / "format2.pt")
    for label, name in ((5, "hexagon"), (1, "disc")):
        image, target = demo.generate_scene(np.random.default_rng(1), first_label=label)
        assert (np.array(model.classes)[np.array(model.predict(image))][target == label] == name).mean() > 0.85


@pytest.mark.parametrize("part", [slice(None), slice(20_000, 21_000)])
def test_zeroed_checkpoint_is_refused(base_checkpoint, part):
    content = np.fromfile(base_checkpoint, np.uint8)
    content[part] = 0
    content.tofile(base_checkpoint)
    with pytest.raises(ValueError, match="damaged"):
        Segmenter.load(base_checkpoint)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint(model, base_checkpoint, monkeypatch):
    before, path_open = base_checkpoint.read_bytes(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: path_open(Path("/dev/full") if "w" in mode else path, mode))
    with pytest.raises(OSError, match=r"cannot write .*best.pt \(No space"):
        model.save(base_checkpoint)
    assert base_checkpoint.read_bytes() == before


def test_stored_checkpoint_of_format_3_loads():
    """The same, with "triangle" added by a pixel head."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests" / "stored" / "format3.pt")
    assert [(group.zoom, bool(group.head)) for group in model.added] == [(1, False), (1.5, True)]
    for label, name in ((5, "hexagon"), (1, "disc"), (2, "triangle")):
        image, target = demo.generate_scene(np.random.default_rng(1), first_label=label)
        assert compute_iou(np.array(model.predict(image)) == model.classes.index(name), target == label, 1) > 0.7


def test_stored_checkpoint_of_format_4_loads():
    """Format 2's, with "triangle" added from one scene, whose digest it keeps, and given a color."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests" / "stored" / "format4.pt")
    image, target = demo.generate_scene(np.random.default_rng(5), first_label=2)
    assert [group.image_digests for group in model.added] == [[], [compute_pixel_digest(image)]]
    assert model.colors == {"triangle": (10, 200, 30)}
    assert compute_iou(np.array(model.predict(image)) == model.classes.index("triangle"), target == 2, 1) > 0.7


def test_resnets_matcher_of_format_3_still_reads_the_last_stage(tiny_resnet):
    model = Segmenter("resnet34", "linear", ["background", "old"], 64)
    model.matcher = Matcher(512, 1)
    image, mask = demo.generate_scene(np.random.default_rng(0), first_label=1)
    model.add_classes([image], [mask == 1], ["new"], quick=True)
    saved = model.pack_checkpoint() | {"segshot_format": 3}
    del saved["outputs"]["colours"], saved["added"][0]["photos"]
    torch.save(saved, "old.pt")
    assert np.array_equal(Segmenter.load("old.pt").predict(image), model.predict(image))


@pytest.mark.parametrize(("version", "label"), [(2, 1), (3, 2), (5, 2)])
def test_stored_model_reproduces_its_mask_after_saving_again(version, label):
    """The masks were predicted by 0.3, 0.5 and 0.6. Format 5's is format 2's, with "triangle" added by a pixel head."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    Segmenter.load(ROOT / f"tests/stored/format{version}.pt", None, "cpu", "fp32").save("again.pt")
    image, _ = demo.generate_scene(np.random.default_rng(1), first_label=label)
    actual = Segmenter.load("again.pt", None, "cpu", "fp32").predict(image)
    assert np.mean(np.equal(actual, Image.open(ROOT / f"tests/stored/format{version}.png"))) > 0.9999


def test_stored_checkpoint_of_format_6_loads():
    """Format 2's, with "triangle" added from one scene, whose labels it keeps, and given bands and an object rule."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests/stored/format6.pt")
    image, target = demo.generate_scene(np.random.default_rng(5), first_label=2)
    record = model.support_records[compute_pixel_digest(image)]
    assert record.names == ["triangle"] and np.array_equal(Image.open(io.BytesIO(record.labels_png)), target == 2)
    assert (model.bands, model.object_rules) == ((3, 2, 1), {"triangle": (120, 900, 0.8, 448)})
    assert compute_iou(np.array(model.predict(image)) == model.classes.index("triangle"), target == 2, 1) > 0.7


def test_stored_checkpoint_of_format_7_loads():
    """Format 2's, with a class that shows only in the fifth band of six."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests/stored/format7.pt", None, "cpu", "fp32")
    assert (model.band_count, model.classes) == (6, ["background", "stain"])
    assert np.mean(np.equal(model.predict(make_sample(1)[0]), Image.open(ROOT / "tests/stored/format7.png"))) > 0.999


def test_stored_checkpoint_of_format_8_loads():
    """Format 2's, with only "triangle", added from one scene by an adaptive pixel head."""
    load_or_skip(lambda: vit.vit("dinov2-s"))
    model = Segmenter.load(ROOT / "tests/stored/format8.pt", None, "cpu", "fp32")
    image, _ = demo.generate_scene(np.random.default_rng(1), first_label=2)
    assert model.classes == ["background", "triangle"] and model.added[0].head.is_adaptive
    assert np.mean(np.equal(model.predict(image), Image.open(ROOT / "tests/stored/format8.png"))) > 0.999


def test_format_5_opens_with_and_without_the_keys_that_it_gained():
    load_or_skip(lambda: vit.vit("dinov2-s"))
    saved = torch.load(ROOT / "tests/stored/format5.pt")
    saved["outputs"]["objects"] = {"disc": {"width": 9.0, "min_pixels": 4, "neck": 0.8}}
    torch.save(saved, "late.pt")
    del saved["outputs"]["objects"], saved["preprocessing"]["bands"]
    torch.save(saved, "early.pt")
    assert Segmenter.load("late.pt").object_rules == {"disc": (9, 4, 0.8, 0)}
    early = Segmenter.load("early.pt")
    assert (early.object_rules, early.bands, early.added_names) == ({}, None, ["disc", "triangle"])
