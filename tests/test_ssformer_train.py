import csv
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch._dynamo.testing import CompileCounterWithBackend

import ssformer_train
from engine.train.inference import MODES
from models.segmenter.network import EncoderDecoder
from tests.helpers import (
    SimulatedCrash,
    get_losses,
    have_equal_weights,
    raise_on_call,
    write_ade20k,
    write_cityscapes,
    write_labeled_directories,
)


def test_defaults_are_the_papers_recipe(tiny_models, monkeypatch):
    arguments = raise_on_call(monkeypatch, ssformer_train.state, "load_training_state", None)
    batches = []

    def record_labels(labels):
        batches.append(labels)
        raise SimulatedCrash

    monkeypatch.setattr(ssformer_train.distributed, "compute_loss_weights", record_labels)
    write_ade20k(Path("datasets/ADEChallengeData2016"))
    write_cityscapes(Path("datasets/cityscapes"))
    for flags, batch, crop, sizes in (
        ([], 1, 512, (683, 512)),
        (["--data", "cityscapes"], 2, 1024, (1365, 1024)),
        (["--data", "cityscapes", "--size", "768", "--batch", "4"], 4, 768, (1365, 1024)),
    ):
        with pytest.raises(SimulatedCrash):
            ssformer_train.main(["--enc", "swin-t", *flags])
        model, optimizer, _, log = arguments[-1]
        assert batches[-1].shape == (batch, crop, crop)
        assert [model.get_resizer().compute_size(*size) for size in ((400, 300), (100, 800))] == [sizes, (256, 2048)]
    rates = [ssformer_train.compute_lr_factor(step, log.step_count) for step in (0, 749, 1499, 80_000, 160_000)]
    assert rates == pytest.approx([1 / 1500, 0.5, 1, 0.5, 0], rel=0.01)
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [
        (pytest.approx(6e-5 / 1500), decay) for decay in (0.01, 0)
    ]
    spared = {id(x) for name, x in model.named_parameters() if any(word in name for word in ("norm", ".bn.", "table"))}
    assert spared == set(map(id, optimizer.param_groups[1]["params"]))


@pytest.mark.parametrize("name", ["ade20k", "cityscapes"])
def test_missing_dataset_error_lists_remedies(run_ssformer, name):
    with pytest.raises(FileNotFoundError, match=r"--root.*--data demo"):
        run_ssformer(f"--data {name}")


@pytest.mark.curves
def test_trains_and_scores_in_cityscapes_layout(run_ssformer, monkeypatch):
    monkeypatch.setattr(ssformer_train, "CITYSCAPES_SIZE", (128, 64))
    write_cityscapes(Path("datasets/cityscapes"))
    trained = run_ssformer("--data cityscapes --batch 4 --steps 80 --lr 2e-3 --out run")
    assert trained["pixel_accuracy"] > 80
    assert get_losses(trained)[-1] < get_losses(trained)[0] / 2
    assert [float(row["loss"]) for row in csv.DictReader(Path("run/log.csv").read_text().splitlines())] == get_losses(
        trained
    )
    assert {"curve.png", "samples.png", "best.pt", "last.pt", "results.json"} < set(os.listdir("run"))
    scores = {mode: run_ssformer(f"--eval --ckpt run/best.pt --mode {mode}") for mode in MODES}
    assert scores["whole"]["iou"] == trained["iou"]
    assert all(score["pixel_accuracy"] > 80 for score in scores.values())
    assert len({score["miou"] for score in scores.values()}) == 3
    assert run_ssformer("--eval --ckpt run/best.pt --size 96")["iou"] == trained["iou"]  # only the crop changes
    write_ade20k(Path("datasets/ade"), ["validation"])
    with pytest.raises(ValueError, match="not those of --data ade20k"):
        run_ssformer("--eval --ckpt run/best.pt --data ade20k")


def test_checkpointing_changes_nothing(run_ssformer):
    flags = f"--data folder --root {write_labeled_directories(Path('own'), val=2)} --batch 4"
    run_ssformer(f"{flags} --out plain")
    run_ssformer(f"{flags} --out lean --checkpointing")
    assert have_equal_weights("plain/last.pt", "lean/last.pt")


def test_accumulation_adds_up_to_the_whole_batch(run_ssformer, monkeypatch):
    """Without dropout and batch statistics, which depend on how a batch is split."""
    monkeypatch.setattr(EncoderDecoder, "train", lambda self, mode=True: torch.nn.Module.train(self, False))
    flags = f"--data folder --root {write_labeled_directories(Path('own'), val=2)} --batch 5 --lr 1e-3"
    whole, split = (get_losses(run_ssformer(f"{flags} --accumulate {pieces}")) for pieces in (1, 3))
    assert split == pytest.approx(whole, rel=1e-3)


def test_compiled_model_trains_the_same(run_ssformer, monkeypatch):
    """Traced whole, forward and backward, but without the minutes of generating code."""
    monkeypatch.setattr(EncoderDecoder, "train", lambda self, mode=True: torch.nn.Module.train(self, False))
    compile_ = torch.compile
    compiler = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", lambda f, **flags: compile_(f, backend=compiler, fullgraph=True, **flags))
    flags = f"--data folder --root {write_labeled_directories(Path('own'), val=2)} --lr 1e-3 --batch 4 --precision bf16"
    assert get_losses(run_ssformer(f"{flags} --compile")) == pytest.approx(get_losses(run_ssformer(flags)), rel=1e-3)
    assert (
        compiler.frame_count == 2
    )  # the model and the loss, through validations, and the short batches that end the epochs


@pytest.mark.parametrize(("call", "workers"), [(2, 0), (6, 3), (9, 1)])
def test_crash_then_resume_gives_the_same_weights(run_ssformer, monkeypatch, call, workers):
    flags = f"--data folder --root {write_labeled_directories(Path('own'), val=2)}"
    whole = run_ssformer(f"{flags} --out whole")
    raise_on_call(monkeypatch, os, "replace", call)
    with pytest.raises(SimulatedCrash):
        run_ssformer(f"{flags} --out broken")
    with pytest.raises(FileExistsError):
        run_ssformer(f"{flags} --out broken")
    assert get_losses(
        ssformer_train.main(f"--out broken --resume --device cpu --workers {workers}".split())
    ) == get_losses(whole)
    assert have_equal_weights("whole/last.pt", "broken/last.pt")


@pytest.mark.parametrize("flags", ["--dec mlp", "--dec upernet --batch 1", "--precision bf16"])
def test_all_ignored_crops_have_zero_loss(run_ssformer, flags):
    root = write_labeled_directories(Path("own"), val=1)
    for mask in root.glob("train/masks/*"):
        Image.new("L", Image.open(mask).size, 255).save(mask)
    assert get_losses(run_ssformer(f"--data folder --root {root} --steps 1 {flags}")) == [0]


def test_training_falls_back_without_a_compiler(run_ssformer, custom_dataset, monkeypatch):
    graphs = []

    def broken(graph, inputs):
        graphs.append(graph)
        raise OSError("no compiler")

    flags, compile_ = f"--data folder --root {custom_dataset} --steps 2", torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile_(f, backend=broken) if f is ssformer_train.compute_loss else f
    )
    assert get_losses(run_ssformer(f"{flags} --compile")) == get_losses(run_ssformer(flags))
    assert graphs
