import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import data
from engine.cache import cache_features
from models import Segmenter, vit
from models.segmenter.images import read_image
from tests.helpers import TINY, have_equal_weights, save_weights


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each image that the encoder sees."""
    seen, forward = [], vit.ViT.forward
    monkeypatch.setattr(vit.ViT, "forward", lambda self, images: seen.extend(images) or forward(self, images))
    return seen


def check_cache(size=112, precision="fp32", weights=None):
    model = Segmenter("dinov2", "linear", ["a", "b"], size, weights, "cpu", precision)
    samples = data.read_dataset("voc", "datasets").train[:3]
    features = cache_features(model, data.SegmentationDataset(samples, [], model.get_resizer(), flip_count=2), "cache")
    assert features.is_encoded and len(features) == 6
    for index in range(6):
        image = read_image(samples[index // 2].image_path)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else image
        assert torch.equal(features[index][0], model.encode(model.preprocess(image))[0][0])


def test_each_flip_is_encoded_once_across_folds_decoders_and_scripts(run_train_base, run_gfss, encoded):
    run_train_base("--fold 1")
    run_train_base("--dec mask")
    run_gfss()
    assert len(encoded) == 2 * 10 + 20


def test_changed_image_size_precision_or_encoder_is_recomputed(tiny_models, voc):
    check_cache()
    check_cache(size=113)
    check_cache(size=70)
    check_cache(precision="bf16")
    check_cache(weights=save_weights(vit.ViT(TINY["dinov2"]), Path("other.safetensors")))
    shutil.copy(voc / "JPEGImages/val_00.jpg", voc / "JPEGImages/train_00.jpg")
    check_cache()


def test_changed_mask_is_used(run_train_base, voc):
    run_train_base("--out first")
    Image.new("L", (112, 84), 9).save(voc / "SegmentationClass/train_00.png")
    run_train_base("--out warm")
    run_train_base("--out cold --cache other")
    assert have_equal_weights("warm/last.pt", "cold/last.pt")
    assert not have_equal_weights("warm/last.pt", "first/last.pt")


def test_truncated_and_corrupt_files_are_recomputed(tiny_models, voc):
    check_cache()
    cut, emptied, damaged, *_ = Path("cache").glob("*/*")
    cut.write_bytes(cut.read_bytes()[:1000])
    emptied.write_bytes(b"")
    damaged.write_bytes(bytes(100) + damaged.read_bytes()[100:])
    check_cache()


def test_concurrent_writers_leave_complete_files(tiny_models, voc):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_cache(), range(4)))
    assert len(list(Path("cache").glob("*/*"))) == 6


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_full_disk_disables_the_cache_with_equal_results(run_train_base, monkeypatch, capsys, dec):
    run_train_base(f"--dec {dec} --recipe paper --lr 0.01 --out cached")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
    capsys.readouterr()
    run_train_base(f"--dec {dec} --recipe paper --lr 0.01 --out uncached --cache full")
    printed = capsys.readouterr().out
    assert printed.index("Continuing without it") < printed.index("step ")
    assert not list(Path("full").glob("*/*"))
    torch.testing.assert_close(*(torch.load(f"{run}/last.pt")["state"] for run in ("cached", "uncached")))


def test_features_that_workers_read_give_the_same_weights_as_preloaded_ones(run_train_base, monkeypatch):
    run_train_base("--dec mask --out preloaded")
    monkeypatch.setattr("engine.cache.MAX_MAPPED_FILES", 0)
    run_train_base("--dec mask --out streamed --workers 2")
    assert have_equal_weights("preloaded/best.pt", "streamed/best.pt")
