from pathlib import Path

import numpy as np
import pytest
import torch

import gfss
import predict as predict_script
import ssformer_train
import train_base
from engine import cli, runs
from models import Segmenter
from models.matcher import Matcher
from models.segmenter import network
from models.segmenter.masks import read_mask
from tests import fake_cuda
from tests.helpers import SimulatedCrash, get_losses, make_synthetic_supports, raise_on_call


@pytest.fixture
def gpu(monkeypatch):
    return fake_cuda.install(monkeypatch, free_memory=10**9)


def test_fake_cuda_mode_rejects_mixed_devices(gpu):
    with gpu:
        x = torch.ones(2, device="cuda") * 2
        with pytest.raises(RuntimeError, match="CPU and on the GPU"):
            x + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        assert x.sum().item() == 4 and x.cpu().is_cpu and torch.ones(2).to("cuda").is_cuda


def test_matcher_takes_eigenvectors_on_the_cpu_as_mps_cannot(gpu, monkeypatch):
    calls = raise_on_call(monkeypatch, torch.linalg, "eigh", None)
    with gpu:
        matcher = Matcher(6, 2).to("cuda")
        matcher.fit_statistics(torch.randn(50, 6, device="cuda"), torch.rand(50, 2, device="cuda"))
        assert [matrix.is_cpu for (matrix,) in calls] == [True] and matcher.whitening.is_cuda


def test_pixel_head_is_trained_and_saved(gpu, base_checkpoint):
    images, targets = make_synthetic_supports([0, 5], [1])
    targets[1][::3], targets[1][1::3] = 255, 255  # strokes
    with gpu:
        model = Segmenter.load(base_checkpoint, None, "cuda", "fp32")
        model.add_classes(images, targets, ["one"])
        model.save("model.pt")
        actual = model.predict(images[0])
    on_cpu = Segmenter.load("model.pt", None, "cpu", "fp32")
    assert on_cpu.added[0].head and np.mean(np.equal(actual, on_cpu.predict(images[0]))) > 0.999


def test_ssformer_trains_and_scores(gpu, run_ssformer, voc):
    with gpu:
        results = run_ssformer("--data voc --steps 1 --mode slide --device cuda --workers 0")
    assert get_losses(results) == pytest.approx(get_losses(run_ssformer("--data voc --steps 1")))


@pytest.mark.parametrize(
    ("model", "free_memory"),
    [
        ("--dec linear", 10**9),
        ("--dec linear", 0),
        ("--dec mask", 10**9),
        ("--enc resnet34 --dec upernet --size 64", 0),
    ],
)
def test_both_stages_score_as_on_a_cpu(run_train_base, run_gfss, tiny_resnet, monkeypatch, model, free_memory):
    flags = "--lr 0.1 --runs 1 --method paper,match" + ",diam" * ("linear" in model)
    expected = (
        get_losses(run_train_base(model)),
        run_gfss(f"{flags} --ckpt {(checkpoint := runs.read_latest_checkpoint())}")["methods"],
    )
    with fake_cuda.install(monkeypatch, free_memory):
        assert get_losses(run_train_base(f"{model} --device cuda --workers 0 --cache other")) == pytest.approx(
            expected[0], rel=0.02
        )
        actual = run_gfss(f"{flags} --ckpt {checkpoint} --device cuda --workers 0")["methods"]
    for method, scores in expected[1].items():
        assert actual[method]["mean"] == pytest.approx(scores["mean"], abs=0.5)


def test_interrupted_runs_resume_in_fp16(gpu, run_train_base, run_gfss, monkeypatch):
    raise_on_call(monkeypatch, train_base, "compute_loss", 5)
    raise_on_call(monkeypatch, gfss, "summarize_runs", 1)
    for script, flags in ((run_train_base, "--dec mask --epochs 3"), (run_gfss, "--runs 1")):
        with gpu:
            with pytest.raises(SimulatedCrash):
                script(f"{flags} --device cuda --workers 0 --precision fp16")
            assert (
                "fp16" in script(f"{flags} --device cuda --workers 0 --precision fp16 --resume")["timings"]["hardware"]
            )


def test_gpu_masks_equal_cpu_masks(gpu, run_predict, custom_dataset):
    run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --out cpu")
    with gpu:
        run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --out gpu --device cuda --workers 0")
        run_predict(
            f"{custom_dataset}/val --ckpt cpu/model.pt --tile 64 --size 32 --out tiled --device cuda --workers 0"
        )
    assert np.mean(np.equal(*(read_mask(Path(out, "masks/images/0.png")) for out in ("gpu", "cpu")))) > 0.999


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_precision_follows_compute_capability(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert network.select_precision(fake_cuda.CUDA) == precision


@pytest.mark.parametrize("script", [train_base, gfss, ssformer_train, predict_script])
def test_running_out_of_memory_names_the_scripts_own_flags(script, capsys):
    def main():
        raise torch.OutOfMemoryError

    with pytest.raises(SystemExit, match="out of memory") as ended:
        cli.run_main(main, script.OUT_OF_MEMORY_HINT)
    with pytest.raises(SystemExit):
        script.parse_args(["-h"])
    flags, usage = {word.strip(",.;") for word in str(ended.value).split() if word[:2] == "--"}, capsys.readouterr().out
    assert flags and all(flag in usage for flag in flags)
