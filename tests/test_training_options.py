"""--init, --encoder-lr and --no-matcher, and what a run records about itself."""

import csv
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_base
from engine import VERSION, runs
from engine.files import read_json
from models import Segmenter, vit
from models.segmenter.checkpoint import read_checkpoint
from models.segmenter.network import EncoderDecoder
from tests.helpers import ROOT, SimulatedCrash, get_losses, have_equal_weights, raise_on_call


def read_state(path):
    return read_checkpoint(path)["state"]


def test_no_matcher_finishes_the_run_and_resume_can_add_one(run_train_base, run_gfss):
    run_train_base("--out whole")
    results = run_train_base("--no-matcher --out run")
    assert read_checkpoint("run/best.pt")["matcher"] is None and list(run_gfss()["methods"]) == ["paper"]
    Path("run/last.pt").unlink()
    assert run_train_base("--out run --resume --matcher")["log"] == results["log"]
    assert have_equal_weights("run/best.pt", "whole/best.pt")


def test_failure_in_the_matcher_keeps_the_run_and_its_results(run_train_base, run_gfss, monkeypatch):
    raise_on_call(monkeypatch, train_base, "train_matcher", 1)
    with pytest.raises(SimulatedCrash):
        run_train_base("--out run")
    assert read_json(Path("run/results.json"))["miou"] > 0 and list(run_gfss()["methods"]) == ["paper"]
    assert "matcher" in run_train_base("--out run --resume")["timings"]["seconds"]


def test_encoder_lr_trains_and_stores_a_vit_in_fp32(run_train_base, run_gfss, run_predict, custom_dataset):
    run_train_base("--encoder-lr 1e-3 --recipe fast --precision bf16 --out tuned --cache unused")
    saved = read_checkpoint("tuned/best.pt")
    assert saved["frozen_encoder"] is None and not list(Path("unused").glob("*/*"))
    for name, pretrained in vit.vit("dinov2").state_dict().items():
        tuned = saved["state"][f"encoder.{name}"]
        assert tuned.dtype == torch.float32 and not torch.equal(tuned, pretrained), name

    shutil.rmtree(torch.hub.get_dir())  # the checkpoint is complete without the pretrained weights
    assert list(run_gfss("--precision bf16")["methods"]) == ["paper", "match"]
    out = run_predict(
        f"{custom_dataset}/val/images --ckpt tuned/best.pt --support {custom_dataset}/train --precision bf16"
    )
    model = Segmenter.load(out / "model.pt", precision="bf16")
    torch.testing.assert_close(model.get_trainable_modules().state_dict(), saved["state"], rtol=0, atol=0)


def test_vits_learning_rate_decays_by_layer(monkeypatch):
    monkeypatch.setitem(vit.SIZES, "dinov2", vit.Size("", 64, 3))
    model = EncoderDecoder("dinov2", "linear", ["a", "b"], device="cpu", pretrained=False, train_encoder=True)
    optimizer = train_base.build_optimizer(model, train_base.RECIPES["fast"], lr=0.5, encoder_lr=0.1)
    lrs = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    names = ["norm.bias", "blocks.2.norm1.bias", "blocks.0.mlp.fc1.weight", "pos_embed", "patch_embed.proj.weight"]
    assert [lrs[model.encoder.get_parameter(x)] for x in names] == pytest.approx([0.1, 0.08, 0.0512, 0.04096, 0.04096])
    assert lrs[model.decoder.classifier.weight] == 0.5 and len(lrs) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("dec", "classifier"),
    [("linear", {"classifier.weight", "classifier.bias"}), ("mask", {"cls_emb", "mask_norm.weight", "mask_norm.bias"})],
)
def test_init_keeps_all_weights_but_a_classifier_of_other_classes(run_train_base, dec, classifier):
    run_train_base(f"--dec {dec} --recipe fast --lr 0.01 --no-matcher --out first")
    first = read_state("first/best.pt")
    flags = "--init first/best.pt --lr 1e-12 --no-matcher --seed 1"
    run_train_base(f"{flags} --out same")
    torch.testing.assert_close(read_state("same/best.pt"), first)
    run_train_base(f"{flags} --novel aeroplane,bicycle --out other")
    other = read_state("other/best.pt")
    changed = {
        x for x in first if first[x].shape != other[x].shape or not torch.allclose(first[x], other[x], atol=1e-6)
    }
    assert changed == {f"decoder.{name}" for name in classifier}


def test_init_from_a_tuned_vit_keeps_its_encoder_fixed(run_train_base):
    run_train_base("--encoder-lr 1e-2 --recipe fast --no-matcher --out tuned")
    run_train_base("--init tuned/best.pt --lr 0.1 --no-matcher --out run")
    tuned, state = read_state("tuned/best.pt"), read_state("run/best.pt")
    assert {name.split(".")[0] for name in tuned if not torch.equal(tuned[name], state[name])} == {"decoder"}


def test_init_refuses_leaks_and_other_architectures(run_train_base):
    run_train_base("--no-matcher --out first")
    Path("train.txt").write_text("train_01\ntrain_02")
    Path("val.txt").write_text("train_00\nval_00")
    for flags, message in {
        "--fold 1": "trained on bus, car, cat, chair, cow",
        "--dec mask": r"is dinov2 \+ linear, expected dinov2 \+ mask",
        "--train-list train.txt --val-list val.txt": "share 1 images: train_00",
    }.items():
        with pytest.raises(ValueError, match=message):
            run_train_base(f"--init first/best.pt {flags}")


def test_ssformer_takes_a_resnet_and_init(run_ssformer, tiny_resnet, custom_dataset, voc):
    run_ssformer(f"--enc resnet34 --data folder --root {custom_dataset} --steps 1 --checkpointing --out first")
    run_ssformer("--enc resnet34 --data voc --steps 1 --lr 1e-12 --init first/best.pt --out second")
    first, second = read_state("first/best.pt"), read_state("second/best.pt")
    for name in ("encoder.conv1.weight", "decoder.fusion_conv.conv.weight"):
        torch.testing.assert_close(second[name], first[name])
    assert len(second["decoder.conv_seg.bias"]) == 21
    with pytest.raises(ValueError, match="pyramid"):
        run_ssformer("--enc dinov2 --dec linear --data voc")


def test_log_has_the_learning_rate_in_csv_and_tensorboard(run_train_base):
    results = run_train_base("--lr 0.2 --tensorboard --no-matcher --out run")
    rows = list(csv.DictReader(Path("run/log.csv").read_text().splitlines()))
    assert [float(row["lr"]) for row in rows] == pytest.approx([0.15, 0.0134], rel=1e-3)  # cosine at 2/6 and 5/6
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("loss", "lr", "miou"):
        expected = [(entry["step"], pytest.approx(entry[name])) for entry in results["log"]]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_results_record_the_version_commit_and_modification(run_train_base, monkeypatch, tmp_path):
    def run_git(command):
        return subprocess.check_output(["git", "-C", "source", *command.split()], text=True).strip()

    Path("source/installed").mkdir(parents=True)
    Path("source/train_base.py").write_text("")
    for command in ("init", "add .", "-c user.name=test -c user.email=test -c commit.gpgsign=false commit -m test"):
        run_git(command)
    monkeypatch.setattr(runs, "SOURCE_ROOT", tmp_path / "source")
    expected = {"segshot": VERSION, "commit": run_git("rev-parse HEAD"), "modified": False}
    assert (
        run_train_base("--no-matcher --out run")["version"]
        == read_json(Path("run/settings.json"))["version"]
        == expected
    )
    Path("source/train_base.py").write_text("edited")
    assert runs.describe_version() == expected | {"modified": True}
    monkeypatch.setattr(runs, "SOURCE_ROOT", tmp_path / "source/installed")  # inside someone else's repository
    assert runs.describe_version() == {"segshot": VERSION, "commit": None, "modified": None}


def test_run_that_0_7_interrupted_resumes_to_the_same_weights(tiny_models):
    """The archive has a dataset, encoder weights, a run killed after its first epoch, and that run's end in 0.7."""
    zipfile.ZipFile(ROOT / "tests/stored/stopped_run_0.7.zip").extractall()
    flags = "--resume --out stopped --root dataset --weights weights.safetensors --cache cache --device cpu"
    results = train_base.main(flags.split())
    expected = torch.load("expected.pt")
    torch.testing.assert_close(read_state("stopped/last.pt"), expected["state"], atol=1e-5, rtol=1e-4)
    assert get_losses(results) == pytest.approx(expected["losses"], rel=1e-4)
