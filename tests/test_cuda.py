import numpy as np
import pytest
import torch

import gfss
import ssformer_train
import train_base
from engine.metric import ConfusionMatrix
from models import Segmenter
from models.segmenter.masks import read_mask
from tests.helpers import get_losses, make_synthetic_supports

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("dec", ["linear", "mask"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_both_stages_score_on_a_gpu_as_on_a_cpu(run_train_base, run_gfss, dec, precision):
    base, gpu = f"--dec {dec} --recipe fast --lr 0.01 --epochs 15", f"--device cuda --precision {precision}"
    assert run_train_base(f"{base} {gpu}")["iou"]["bus"] == pytest.approx(run_train_base(base)["iou"]["bus"], abs=10)
    methods = "paper,match"
    if dec == "mask":
        methods += ",tokens"
    elif precision == "fp32":  # diam amplifies the rounding of half precision, on a CPU too
        methods += ",diam"
    actual, expected = (run_gfss(f"--lr 0.01 --steps 50 --method {methods} {flags}")["methods"] for flags in (gpu, ""))
    for method in expected:
        assert actual[method]["novel"] == pytest.approx(expected[method]["novel"], abs=3)


@pytest.mark.parametrize("num_classes", [2, 21, 255])
def test_confusion_matrix_counts_on_a_gpu_as_on_a_cpu(num_classes):
    target, prediction = (torch.randint(limit, (900, 700), dtype=torch.uint8) for limit in (256, num_classes))
    actual, expected = ConfusionMatrix(num_classes, "cuda"), ConfusionMatrix(num_classes)
    actual.add(target.cuda(), prediction.cuda())
    expected.add(target, prediction)
    assert torch.equal(actual.counts.cpu(), expected.counts)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.05), ("fp16", 0.05)])
def test_resnet_trains_by_the_papers_recipe_as_on_a_cpu(run_train_base, run_gfss, tiny_resnet, precision, tolerance):
    model, gpu = "--enc resnet34 --dec upernet", f"--device cuda --precision {precision}"
    assert get_losses(run_train_base(f"{model} {gpu}")) == pytest.approx(
        get_losses(run_train_base(model)), rel=tolerance
    )
    assert run_gfss(gpu)["methods"]["match"]["novel"] == pytest.approx(run_gfss()["methods"]["match"]["novel"], abs=3)


def test_classes_added_on_a_gpu_predict_on_a_cpu(run_predict, custom_dataset):
    gpu = run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --out gpu --device cuda")
    cpu = run_predict(f"{custom_dataset}/val --ckpt gpu/model.pt --out cpu")
    assert np.mean(np.equal(*(read_mask(out / "masks/images/0.png") for out in (gpu, cpu)))) > 0.98


@pytest.mark.parametrize(
    "flags", ["--precision bf16", "--precision fp16 --checkpointing", "--precision fp32 --compile"]
)
def test_ssformer_learns_on_a_gpu(run_ssformer, voc, flags):
    results = run_ssformer(f"--data voc --batch 4 --steps 80 --lr 2e-3 --device cuda {flags}")
    assert results["pixel_accuracy"] > 70


def test_pixel_head_trained_on_a_gpu_predicts_on_a_cpu(base_checkpoint):
    images, targets = make_synthetic_supports([0, 5, 10], [1])
    model = Segmenter.load(base_checkpoint, None, "cuda")
    model.add_classes(images, targets, ["one"])
    model.save("model.pt")
    on_cpu = Segmenter.load("model.pt", None, "cpu", "fp32")
    assert np.mean(np.equal(list(model.predict_many(images))[2], on_cpu.predict(images[2]))) > 0.98


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_vit_is_tuned_on_a_gpu_as_well_as_on_a_cpu(run_train_base, precision):
    flags = "--encoder-lr 1e-3 --recipe fast --dec mask --no-matcher --epochs 10"
    actual = run_train_base(f"{flags} --device cuda --precision {precision}")["iou"]["bus"]
    assert actual > run_train_base(flags)["iou"]["bus"] - 10  # the devices draw different dropout masks


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("script", "flags"),
    [(train_base, "--dec mask"), (train_base, "--enc swin-t"), (ssformer_train, "--accumulate 2"), (gfss, "")],
)
def test_step_never_synchronizes(run_train_base, run_gfss, run_ssformer, monkeypatch, script, flags, precision):
    """From the second loss to the third, which spans a backward pass, an update, a batch and a forward pass."""
    compute_loss = script.compute_loss
    modes = iter(["default", "default", "error", "error"] if "accumulate" in flags else ["default", "error"])

    def compute_loss_and_set_mode(*args):
        torch.cuda.set_sync_debug_mode(next(modes, "default"))
        return compute_loss(*args)

    if script is gfss:
        run_train_base("--dec mask --no-matcher")
    run = {train_base: run_train_base, gfss: run_gfss, ssformer_train: run_ssformer}[script]
    flags += {train_base: " --no-matcher", gfss: "", ssformer_train: " --data voc --eval-every 4"}[script]
    monkeypatch.setattr(script, "compute_loss", compute_loss_and_set_mode)
    try:
        run(f"{flags} --device cuda --precision {precision}")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert next(modes, None) is None
