"""Each recipe of docs/extending.md, followed in a copy of the code, and then used from the command line."""

import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import gfss
import ssformer_train
import train_base
from engine.fewshot import adaptation
from engine.fewshot.methods import METHODS
from engine.files import read_json
from models import Segmenter
from models.segmenter.network import ENCODERS, Encoder
from tests.helpers import ROOT, compute_iou, get_losses, make_synthetic_supports, raise_on_call

LOSS_RECIPE, *RECIPES = [
    text for text in (ROOT / "docs/extending.md").read_text("utf-8").split("\n## ") if "```python" in text
]


def apply_recipe(recipe, clone):
    before, code, after = re.split(r"```(?:python\n)?", recipe)
    target = clone / re.findall(r"`([\w/]+\.py)`:", before)[-1]
    line, table = re.search(r"add `(.*?)` to `(\w+)`", after).groups()
    importing = re.search(r"Import (it|`\w+`) in `(.*?)`", after)
    if importing:
        target.write_text(code)
        [name] = re.findall(r"class (\w+)", code) or [None]
        code = f"from ..{target.stem} import {name}" if name else f"from . import {target.stem}"
        target = clone / importing[2]
    text, count = re.subn(
        rf"^{table}\b.* = [\[{{]\n", lambda match: f"{code}\n{match[0]}{line},\n", target.read_text(), flags=re.M
    )
    assert count == 1
    target.write_text(text)


def run_script(command):
    script, *flags = command.split()
    done = subprocess.run([sys.executable, f"clone/{script}", *flags, "--device=cpu"], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]


def test_six_recipes_work_together(custom_dataset):
    clone = Path("clone")
    for directory in ("engine", "models"):
        shutil.copytree(ROOT / directory, clone / directory, ignore=shutil.ignore_patterns("*.pt", "__pycache__"))
    for script in ROOT.glob("*.py"):
        shutil.copy(script, clone)
    assert len(RECIPES) == 6
    for recipe in RECIPES:
        apply_recipe(recipe, clone)
    arrays = shutil.copytree(custom_dataset / "train/images", custom_dataset / "arrays")
    for mask in custom_dataset.glob("train/masks/*"):
        np.save(arrays / mask.stem, Image.open(mask))

    run_script(
        f"train_base.py --enc patches --dec hidden --data pets --root {custom_dataset} "
        "--size 64 --recipe fast --lr .03 --out base"
    )
    run_script("gfss.py --method prototype,paper --runs 1 --steps 5 --out few")
    run_script(f"predict.py {custom_dataset}/val/images --ckpt base/best.pt --support {arrays} --format raw --out out")
    assert read_json(Path("base/results.json"))["miou"] > 50
    assert read_json(Path("few/results.json"))["methods"].keys() == {"prototype", "paper"}
    assert Path("out/raw/0.bin").read_bytes() == Image.open("out/masks/0.png").tobytes()


def test_recipes_method_finds_novel_classes(base_checkpoint, run_gfss, monkeypatch):
    exec(re.split(r"```(?:python\n)?", RECIPES[-1])[1], names := {})
    monkeypatch.setitem(METHODS, "prototype", names["prepare"])
    assert run_gfss("--method prototype")["methods"]["prototype"]["novel"] > 30


@pytest.mark.parametrize("strides", [[8], [4, 8], [2, 4, 8]])
def test_frozen_encoder_may_give_any_number_of_maps(strides, run_train_base, monkeypatch):
    class Pools(nn.Module):
        def __init__(self, *_):
            super().__init__()
            self.channels, self.strides = [3] * len(strides), strides

        def forward(self, images):
            return [F.avg_pool2d(images, stride) for stride in strides]

    monkeypatch.setitem(ENCODERS, "pools", Encoder(Pools, Pools, frozen=True))
    run_train_base("--enc pools --out pools")
    model = Segmenter.load("pools/best.pt")
    photos, masks = make_synthetic_supports([0], [1])
    model.add_classes(photos, masks, ["one"])
    assert compute_iou(np.array(model.predict(photos[0])) == model.classes.index("one"), masks[0], 1) > 0.8


def add_dice(script, monkeypatch):
    """Inserts the manual's lines into the script's compute_loss, and returns the original function."""
    code = re.findall(r"```python\n(.*?)```", LOSS_RECIPE, re.DOTALL)[script is gfss]
    original = script.compute_loss
    source = inspect.getsource(original).replace("    return loss", textwrap.indent(code, "    ") + "    return loss")
    exec(source, names := dict(vars(script)))
    monkeypatch.setattr(script, "compute_loss", names["compute_loss"])
    return original


@pytest.mark.parametrize("script", [train_base, ssformer_train])
def test_dice_recipe_adds_the_whole_batchs_dice(run_train_base, run_ssformer, monkeypatch, script):
    run, flags = (run_train_base, "--no-matcher") if script is train_base else (run_ssformer, "--data voc")
    [plain_loss] = get_losses(run(f"{flags} --batch 8 --steps 1"))
    add_dice(script, monkeypatch)
    calls = raise_on_call(monkeypatch, script, "compute_loss", None)
    [loss] = get_losses(run(f"{flags} --batch 8 --steps 1"))
    [(logits, labels, _)] = calls
    probabilities = F.interpolate(logits.detach(), labels.shape[1:], mode="bilinear").softmax(1)
    dice = []
    for label, class_probabilities in enumerate(probabilities.unbind(1)):
        predicted, target = class_probabilities[labels != 255], labels[labels != 255] == label
        dice.append((2 * predicted[target].sum() + 1) / (predicted.sum() + target.sum() + 1))
    assert len(labels) == 8 and loss - plain_loss == pytest.approx(1 - np.mean(dice), rel=1e-4)


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_dice_recipe_adapts_the_same_at_any_batch(run_train_base, run_gfss, monkeypatch, dec):
    run_train_base(f"--dec {dec} --no-matcher")
    calls = raise_on_call(monkeypatch, adaptation, "save_heads", None)

    def adapt(batch_size):
        calls.clear()
        run_gfss(f"--method paper --runs 1 --lr 0.1 --batch {batch_size}")
        return torch.cat([heads["weight"] for *_, heads in calls])

    plain = adapt(1)
    add_dice(gfss, monkeypatch)
    with_dice = adapt(1)
    torch.testing.assert_close(adapt(3), with_dice, atol=1e-5, rtol=1e-4)
    assert (with_dice - plain).abs().max() > 1e-3
