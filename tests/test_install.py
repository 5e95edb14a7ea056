"""The default model, the README's use of it, and the installed command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import predict
import score
from data import VOC_CLASSES
from engine import demo
from models import vit
from models.segmenter.checkpoint import SHIPPED_MODELS, read_checkpoint

from .helpers import ROOT, compute_iou, load_or_skip, read_area_rows, read_class_names


def run(*command, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert not (check and done.returncode), done.stderr
    return done


@pytest.mark.parametrize("enc", SHIPPED_MODELS)
def test_each_shipped_model_is_small_and_knows_voc(enc):
    saved = read_checkpoint(SHIPPED_MODELS[enc])
    assert SHIPPED_MODELS[enc].stat().st_size < 5_000_000 and saved["matcher"]
    assert (saved["enc"], saved["classes"], saved["trained_on"]["root"]) == (enc, VOC_CLASSES, None)


def test_another_encoder_takes_one_flag():
    load_or_skip(lambda: vit.vit("dinov2-s"))
    out = predict.main(f"{ROOT}/examples/checked --support {ROOT}/examples/labelled --enc dinov2-s --quick".split())
    assert read_checkpoint(out / "model.pt")["enc"] == "dinov2-s"
    assert score.main([f"{ROOT}/examples/checked", f"--ckpt={out}/model.pt"])["miou"] > 70


def test_readmes_first_command():
    load_or_skip(vit.vit)
    shutil.copytree(ROOT / "examples", "examples")
    assert sum(path.stat().st_size for path in Path("examples").rglob("*.*")) < 1_000_000
    _, script, *flags = shlex.split(re.findall(r"python predict\.py .*", (ROOT / "README.md").read_text("utf-8"))[0])
    run(sys.executable, ROOT / script, *flags)
    assert read_class_names(Path("out"))[-3:] == ["date", "fig", "hazelnut"]
    actual = {(row["photo"], row["class"]) for row in read_area_rows(Path("out")) if float(row["percent"]) > 1}
    assert {(path.name, name) for path in Path("examples/photos").iterdir() for name in ("date", "fig")} <= actual


def test_manuals_python_lines():
    load_or_skip(vit.vit)
    (image, mask), (other, target) = (
        demo.generate_scene(np.random.default_rng(seed), first_label=2) for seed in (0, 1)
    )
    image.save("fig.jpg"), Image.fromarray(mask == 2).save("fig_mask.png"), other.save("photo.jpg")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/photos.md").read_text("utf-8"), re.DOTALL)
    exec(code, {})
    assert compute_iou(np.array(Image.open("mask.png")) == 21, target == 2, 1) > 0.8
    assert read_checkpoint("model.pt")["outputs"]["classes"] == [*VOC_CLASSES, "fig"]


@pytest.mark.skipif(os.name != "posix" or not shutil.which("git"), reason="needs git and a POSIX layout")
def test_installing_gives_one_package_and_a_command_that_works_elsewhere(tmp_path):
    """From git, for which pip builds the wheel."""
    load_or_skip(vit.vit)
    litter = shutil.ignore_patterns(".*", "__pycache__", "cache", "datasets", "runs", "out", "build", "*.egg-info")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=litter)
    venv.create("env")
    [packages] = Path("env").glob("lib/*/site-packages")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    for step in ("init", "add .", "-c user.name=test -c user.email=test -c commit.gpgsign=false commit -m test"):
        run("git", "-C", clone, *step.split())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # torch is too large to install again
    run("env/bin/python", "-m", "pip", "install", *offline, f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"segshot", "borrowed.pth"}

    assert re.fullmatch(r"segshot \d+\.\d+\n", run("env/bin/segshot", "--version").stdout)
    assert "a model as one ONNX file" in run("env/bin/segshot", "-h").stdout
    Image.new("RGB", (90, 20)).save("a.jpg")
    Path("cut.jpg").write_bytes(Path("a.jpg").read_bytes()[:100])
    Path("data.py").write_text("raise SystemExit('a file of the user was imported')")
    done = run("env/bin/segshot", "predict", "a.jpg", "cut.jpg", "--out", "out", check=False)
    assert done.returncode == 1 and "cut.jpg cannot be read" in done.stderr and "Traceback" not in done.stderr
    assert Image.open("out/masks/a.png").size == (90, 20)
    installed = {path.relative_to(packages / "segshot") for path in packages.glob("segshot/**/*.py")}
    assert installed >= {
        path.relative_to(ROOT) for part in ("engine", "models") for path in ROOT.glob(f"{part}/**/*.py")
    }
    run("env/bin/python", "-c", "from segshot.models import Segmenter; assert Segmenter.load('dinov2-s').matcher")
