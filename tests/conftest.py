import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import gfss
import predict as predict_script
import ssformer_train
import train_base
from engine import runs
from engine.train import log
from engine.train import matcher as train_matcher
from models import Segmenter, pixel_head, resnet, swin, vit
from models.segmenter import fitting
from models.segmenter.network import DECODERS, Decoder
from models.upernet import UPerNet

from .helpers import TINY, TINY_SWIN, save_weights, write_labeled_directories, write_voc

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the scripts that they start
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(pixel_head, "SAMPLE_COUNT", 3000)
    monkeypatch.setattr(pixel_head, "STEP_COUNT", 80)
    monkeypatch.setattr(fitting, "MIN_SAME_SCENE_CORRELATION", 0.99)  # the generated scenes all have one layout
    for name, value in {"ROUND_COUNT": 2, "SETS_PER_ROUND": 3, "STEP_COUNT": 30}.items():
        monkeypatch.setattr(train_matcher, name, value)


@pytest.fixture(autouse=True)
def skip_curves(request, monkeypatch):
    """Drawing one takes as long as a tiny run."""
    if "curves" not in request.keywords:
        monkeypatch.setattr(log, "write_chart", lambda *_: True)


@pytest.fixture
def short_graph(monkeypatch):
    """Keep the graph's operators but not their repetitions, since tracing takes time for each one."""
    monkeypatch.setattr("models.matcher.NEIGHBOR_OFFSETS", [(0, 0), (-1, 0), (0, -1), (0, 1), (1, 0)])
    monkeypatch.setattr("models.matcher.SMOOTHING_ITERATIONS", 1)
    monkeypatch.setattr(pixel_head, "FILTER_SCALES", pixel_head.FILTER_SCALES[::2])
    monkeypatch.setattr(pixel_head, "FINE_SCALE_COUNT", 1)


@pytest.fixture
def tiny_models(tmp_path, monkeypatch):
    """The models become narrow or shallow, and the weights of dino, dinov2 and swin-t look already downloaded."""
    monkeypatch.setattr(resnet, "DEPTHS", [1, 1, 1, 1])
    monkeypatch.setitem(DECODERS, "upernet", Decoder(partial(UPerNet, width=64), reads_pyramid=True))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    models = [(vit.SIZES, name, size, vit.ViT) for name, size in TINY.items()]
    for sizes, name, size, model in [*models, (swin.SIZES, "swin-t", TINY_SWIN, swin.Swin)]:
        monkeypatch.setitem(sizes, name, size)
        save_weights(model(size), Path(torch.hub.get_dir(), "checkpoints", f"{size.repo}.safetensors"))


@pytest.fixture
def tiny_resnet(tiny_models):
    save_weights(resnet.ResNet("resnet34"), Path(torch.hub.get_dir(), "checkpoints", "resnet34.tv_in1k.safetensors"))


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "datasets" / "VOCdevkit" / "VOC2012")


def bind_script(main, defaults):
    return lambda flags="": main(f"{defaults} {flags}".split())


@pytest.fixture
def run_train_base(tiny_models, voc):
    return bind_script(train_base.main, "--size 112 --epochs 2 --batch 4 --device cpu --precision fp32")


@pytest.fixture
def run_gfss():
    return bind_script(gfss.main, "--runs 2 --queries 8 --steps 5 --device cpu --precision fp32")


@pytest.fixture
def run_ssformer(tiny_models):
    return bind_script(ssformer_train.main, "--enc swin-t --size 64 --batch 2 --steps 4 --device cpu --precision fp32")


@pytest.fixture(scope="session")
def base_run_copy(tmp_path_factory):
    return tmp_path_factory.mktemp("base_run") / "base"


@pytest.fixture
def base_checkpoint(run_train_base, base_run_copy):
    """A checkpoint that has the colors 6 and 7 as bus and car, and 1 to 5 as background. It is trained once."""
    if not base_run_copy.exists():
        run_train_base("--recipe fast --lr 0.1 --epochs 15 --out base")
        shutil.move("base", base_run_copy)
    path = shutil.copytree(base_run_copy, Path("base").resolve()) / "best.pt"
    saved = torch.load(path)
    saved["trained_on"]["root"] = str(Path("datasets").resolve())
    torch.save(saved, path)
    runs.mark_latest_checkpoint(path)
    torch.manual_seed(0)
    return path


@pytest.fixture
def model(base_checkpoint):
    return Segmenter.load(base_checkpoint, None, "cpu", "fp32")


@pytest.fixture
def custom_dataset(tmp_path):
    """Labeled directories of the same colors, named a to g."""
    return write_labeled_directories(tmp_path / "own", train=10, val=5)


@pytest.fixture
def run_predict(base_checkpoint):
    return bind_script(predict_script.main, f"--ckpt {base_checkpoint} --quick --device cpu --precision fp32")
