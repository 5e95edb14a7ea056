import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import train_base
from engine.output_directory import OutputDirectory
from engine.train.steps import sample_batch_indices
from models import Segmenter, resnet, vit
from models.segmenter.images import read_image
from models.segmenter.masks import build_label_lookup_table, read_mask
from tests.helpers import (
    SimulatedCrash,
    get_losses,
    have_equal_weights,
    raise_on_call,
    save_weights,
    write_files,
    write_labeled_directories,
)

SCRIPT = [sys.executable, train_base.__file__]


def random_resnet(name):
    encoder = resnet.ResNet(name)
    for layer, weight in encoder.named_parameters():
        if layer.endswith("bn2.weight" if name == "resnet34" else "bn3.weight"):
            weight.data.zero_()  # without pretraining, a deep network needs this to learn in a few steps
    return f"--enc {name} --weights {save_weights(encoder, Path('resnet.safetensors'))}"


@pytest.mark.parametrize(
    ("enc", "dec"),
    [(enc, dec) for enc in ("resnet34", "resnet50") for dec in ("linear", "upernet")]
    + [(enc, dec) for enc in ("dino", "dinov2") for dec in ("linear", "mask")]
    + [("swin-t", "mlp")],
)
def test_each_row_of_the_papers_table_and_ssformer_learns_base_and_novel_classes(run_train_base, run_gfss, enc, dec):
    if "resnet" in enc:
        flags = (
            f"{random_resnet(enc)} --epochs 8 {'--size 64 --lr 1e-3' if dec == 'upernet' else '--size 128 --lr 0.03'}"
        )
    else:
        flags = f"--enc {enc} --epochs 30" if dec == "mask" else f"--enc {enc} --lr 0.01 --epochs 15"
    methods = ["paper"] if enc == "resnet50" else ["paper", "match"]  # a matcher over 3,072 channels takes a minute
    trained = run_train_base(
        f"{flags} --dec {dec} --recipe fast {'--matcher' if 'match' in methods else '--no-matcher'}"
    )
    assert min(trained["iou"]["bus"], trained["iou"]["car"]) > 40
    untrained = run_gfss("--runs 1 --queries all --lr 1e-9 --method paper")["methods"]["paper"]
    lr = {"upernet": 0.3, "mask": 1}.get(dec, 0.03)
    adapted = run_gfss(f"--runs 1 --queries all --lr {lr} --steps 150 --method {','.join(methods)}")["methods"]
    assert min(adapted[method]["novel"] for method in methods) > untrained["novel"] + 10


def test_default_is_the_papers_recipe(tiny_models):
    args, mask_args = train_base.parse_args([]), train_base.parse_args(["--dec", "mask"])
    recipe, _ = map(train_base.select_recipe, (args, mask_args))
    assert (args.enc, args.size, args.epochs, args.batch, args.fold) == ("dinov2", 448, 100, 8, "0")
    optimizer = train_base.build_optimizer(Segmenter("dinov2", "linear", ["a", "b"]), recipe, args.lr, None)
    assert isinstance(optimizer, torch.optim.SGD)
    assert [optimizer.param_groups[0][key] for key in ("lr", "momentum", "weight_decay")] == [2.5e-4, 0.9, 1e-4]
    assert (args.recipe, mask_args.recipe) == ("paper", "fast")
    assert [train_base.compute_lr_factor(step, 100, 0) for step in (0, 50, 100)] == pytest.approx([1, 0.5, 0])


def test_training_is_a_plain_loop_with_torchs_loss(run_train_base, voc, monkeypatch):
    monkeypatch.setattr("engine.cell_targets.CELL_SIZE", 1)
    run_train_base("--lr 0.05 --out run")
    torch.manual_seed(0)
    model, samples = (
        Segmenter("dinov2", "linear", ["x"] * 16, 112, None, "cpu", "fp32"),
        data.read_dataset("voc", voc).train,
    )
    optimizer = torch.optim.SGD(model.decoder.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    schedule, table = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6),
        build_label_lookup_table([0, *range(6, 21)]),
    )
    for step in range(6):
        logits, labels = [], []
        for i, flip in zip(sample_batch_indices(10, 4, step, 0), np.random.default_rng([0, step, 1]).random(4) < 0.5):
            image, mask = read_image(samples[i].image_path), Image.fromarray(table[read_mask(samples[i].mask_path)])
            image, mask = (x.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else x for x in (image, mask))
            x = model.preprocess(image)
            logits.append(F.interpolate(model(x), x.shape[2:], mode="bilinear")[0].flatten(1).T)
            labels.append(torch.tensor(np.array(mask.resize(x.shape[:1:-1], Image.Resampling.NEAREST))).flatten())
        optimizer.zero_grad()
        F.cross_entropy(torch.cat(logits), torch.cat(labels).long(), ignore_index=255).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(
        torch.load("run/last.pt")["state"], model.get_trainable_modules().state_dict(), atol=1e-5, rtol=1e-4
    )


def test_released_recipe_is_a_plain_loop_too(run_train_base, run_gfss, voc, monkeypatch, capsys):
    with pytest.raises(ValueError, match="16,384 pixels of a base class"):
        run_train_base("--recipe released")
    monkeypatch.setitem(train_base.RECIPES, "released", train_base.RECIPES["released"]._replace(min_object_pixels=2500))
    monkeypatch.setattr("engine.cell_targets.CELL_SIZE", 1)
    results = run_train_base("--recipe released --batch 10 --out run")
    samples = [x for x in data.read_dataset("voc", voc).train if np.isin(x.load_labels(), [6, 7]).sum() >= 2500]
    assert 0 < results["protocol"]["train_images"] == len(samples) < 10
    torch.manual_seed(0)
    model = Segmenter("dinov2", "linear", ["x"] * 16, 112, None, "cpu", "fp32")
    optimizer = torch.optim.SGD(model.decoder.parameters(), 5e-3, momentum=0.9, weight_decay=1e-4, nesterov=True)
    schedule, table = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2),
        np.uint8([0, *[255] * 5, 1, 2, *[255] * 248]),
    )
    for step in range(2):
        logits, labels = [], []
        flips = np.random.default_rng([0, step, 1]).random((2, len(samples))).T < 0.5
        for i, flip in zip(sample_batch_indices(len(samples), 10, step, 0), flips):
            axes = np.array([1, 0])[flip]
            x = model.preprocess(Image.fromarray(np.flip(samples[i].load_image(), axes)))
            mask = Image.fromarray(np.flip(table[samples[i].load_labels()], axes))
            logits.append(F.interpolate(model(x), x.shape[2:], mode="bilinear")[0].flatten(1).T)
            labels.append(torch.tensor(np.array(mask.resize(x.shape[:1:-1], Image.Resampling.NEAREST))).flatten())
        optimizer.zero_grad()
        F.cross_entropy(torch.cat(logits), torch.cat(labels).long(), ignore_index=255, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    saved = torch.load("run/last.pt")
    torch.testing.assert_close(saved["state"], model.get_trainable_modules().state_dict(), atol=1e-6, rtol=1e-4)
    assert saved["trained_on"]["novel_pixels"] == results["protocol"]["novel_pixels"] == "void"
    assert run_gfss()["protocol"]["base_training"] == {"recipe": "released", "novel_pixels": "void"}
    assert "told the model where the novel objects are" in capsys.readouterr().out


def test_best_pt_scores_what_results_json_says(run_train_base, voc):
    run_train_base("--recipe fast --lr 0.3 --steps 14")
    results = json.loads(Path("runs/dinov2-linear-voc-fold0/results.json").read_text())
    assert [entry["step"] for entry in results["log"] if "miou" in entry] == [3, 6, 9, 12, 14]
    assert results["miou"] == max(entry.get("miou", 0) for entry in results["log"])
    model, val = (
        Segmenter.load("runs/dinov2-linear-voc-fold0/best.pt", None, "cpu", "fp32"),
        data.read_dataset("voc", voc).val,
    )
    target = np.concatenate([read_mask(sample.mask_path).ravel() for sample in val])
    predicted = np.concatenate([np.array(model.predict(Image.open(sample.image_path))).ravel() for sample in val])
    bus, said_bus = target == 6, (predicted == model.classes.index("bus")) & (target != 255)
    assert results["iou"]["bus"] == pytest.approx(100 * (bus & said_bus).sum() / (bus | said_bus).sum(), abs=0.01)


def test_all_ignored_batch_has_zero_loss(run_train_base, voc):
    for mask in voc.glob("SegmentationClass/train_*"):
        Image.new("L", Image.open(mask).size, 255).save(mask)
    assert get_losses(run_train_base("--dec mask")) == [0, 0]


@pytest.mark.parametrize("batch", [1, 9])
def test_upernet_trains_on_a_batch_of_one(run_train_base, batch):
    results = run_train_base(f"{random_resnet('resnet34')} --dec upernet --size 64 --batch {batch} --steps 2")
    assert 0 < results["log"][0]["loss"] < 10


def test_frozen_encoder_stays_bit_identical(tiny_models):
    model = Segmenter("dinov2", "mask", ["a", "b", "c"]).train()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model(torch.randn(2, 3, 28, 42))[:, 0].mean().backward()
    optimizer.step()
    changed = {name.split(".")[0] for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert changed == {"decoder"}
    assert not any(module.training for module in model.encoder.modules())


def test_nan_loss_stops_and_leaves_the_good_checkpoint(run_train_base, monkeypatch):
    loss, calls = train_base.compute_loss, iter(range(100))
    monkeypatch.setattr(train_base, "compute_loss", lambda *x: loss(*x) * (1 if next(calls) < 4 else torch.nan))
    with pytest.raises(FloatingPointError, match="by step 6"):
        run_train_base("--out run")
    assert all(x.isfinite().all() for name in ("best", "last") for x in torch.load(f"run/{name}.pt")["state"].values())


@pytest.mark.parametrize(
    ("call", "workers"), [(1, 0), (2, 0), (3, 1), (4, 3), (5, 0), (6, 2), (7, 0), (10, 0), (11, 0)]
)
def test_crash_at_any_write_then_resume_gives_the_same_weights(run_train_base, monkeypatch, call, workers):
    flags = "--dec mask --recipe fast --epochs 3"
    whole = run_train_base(f"{flags} --out whole")
    raise_on_call(monkeypatch, os, "replace", call)
    with pytest.raises(SimulatedCrash):
        run_train_base(f"{flags} --out broken")
    resumed = run_train_base(f"{flags} --out broken --resume --workers {workers}")
    assert have_equal_weights("whole/last.pt", "broken/last.pt")
    assert have_equal_weights("whole/best.pt", "broken/best.pt")
    assert get_losses(resumed) == get_losses(whole)


def test_resume_needs_only_out_replays_nothing_and_keeps_batch_norm(run_train_base, monkeypatch):
    flags = f"{random_resnet('resnet34')} --size 64"
    run_train_base(f"{flags} --out whole")
    calls = raise_on_call(monkeypatch, train_base, "sample_batch_indices", 5)
    with pytest.raises(SimulatedCrash):
        run_train_base(f"{flags} --out broken")
    train_base.main(["--resume", "--out", "broken", "--device", "cpu"])
    assert [step for _, _, step, *_ in calls] == [0, 1, 2, 3, 4, 3, 4, 5]
    assert have_equal_weights("whole/last.pt", "broken/last.pt")


def test_killed_process_resumes(voc):
    weights = save_weights(vit.ViT(vit.SIZES["dinov2-s"]), Path("weights.safetensors"))
    flags = f"--enc dinov2-s --weights {weights} --size 28 --epochs 25 --device cpu".split()
    with subprocess.Popen([*SCRIPT, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path("runs").glob("*/last.pt")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    train_base.main([*flags, "--resume"])
    train_base.main([*flags, "--out", "whole"])
    assert all(have_equal_weights(f"whole/{x}.pt", f"runs/dinov2-s-linear-voc-fold0/{x}.pt") for x in ("last", "best"))


def test_earlier_run_is_not_overwritten(run_train_base, run_gfss, voc):
    run_train_base("--out run")
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    for script in (run_train_base, run_gfss):
        with pytest.raises(FileExistsError, match="earlier run"):
            script("--out run")
    with pytest.raises(FileExistsError, match=r"not a run of gfss\.py"):
        run_gfss("--out run --resume")
    with pytest.raises(FileExistsError, match="started with --seed 0"):
        run_train_base("--out run --resume --seed 1")
    mask = voc / "SegmentationClass/train_00.png"
    Image.fromarray(np.fliplr(read_mask(mask))).save(mask)  # each class keeps its area
    with pytest.raises(FileExistsError, match="other images, masks"):
        run_train_base("--out run --resume")
    assert before == {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    run_train_base()
    run_train_base()
    assert sorted(path.parent.name[-5:] for path in Path("runs").glob("*/best.pt")) == ["fold0", "ld0-2"]


def test_overlapping_lists_are_refused(run_train_base):
    Path("list.txt").write_text("train_00\nval_07\n")
    with pytest.raises(ValueError, match="share 1 images: val_07"):
        run_train_base("--train-list list.txt")


def test_labeled_directories_train_and_adapt(run_train_base, run_gfss):
    run_train_base(f"--data folder --root {write_labeled_directories(Path('own'))} --fold 1")
    assert run_gfss()["protocol"]["novel"] == ["b", "c"]


def test_error_is_two_lines_without_a_traceback():
    done = subprocess.run(SCRIPT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: there is no PASCAL VOC")
    assert len(done.stderr.splitlines()) == 2
    assert not Path("runs").exists()


def test_export_replaces_only_an_earlier_export(run_train_base):
    run_train_base("--out run --export new/shared.pt"), run_train_base("--export new/shared.pt")
    Path("notes.txt").write_text("mine")
    for name in ("notes.txt", "run/best.pt", "run", "notes.txt/model.pt", "other/last.pt"):
        with pytest.raises((OSError, ValueError), match="--export"):
            run_train_base(f"--out other --export {name}")
    assert Path("notes.txt").read_text() == "mine" and not Path("other").exists()


@pytest.mark.parametrize("name", ["settings.json", "log.csv", "curve.png", "best.pt"])
@pytest.mark.parametrize("content", ["[1]", '{"editor": 1}', "mine"])
def test_file_of_the_user_in_out_is_refused_and_stays(run_train_base, name, content):
    write_files({name: content}, "out")
    for flags in ("", "--resume"):
        with pytest.raises(FileExistsError, match=name):
            run_train_base(f"--out out {flags}")
    assert os.listdir("out") == [name] and Path("out", name).read_text() == content


def test_resume_keeps_a_log_that_the_user_changed(run_train_base, monkeypatch, capsys):
    raise_on_call(monkeypatch, train_base, "sample_batch_indices", 5)
    with pytest.raises(SimulatedCrash):
        run_train_base("--out run")
    Path("run/log.csv").write_text("mine")
    run_train_base("--out run --resume")
    assert Path("run/log.csv").read_text() == "mine" and "Kept what you made" in capsys.readouterr().out


def test_second_job_on_one_directory_is_refused(run_train_base, run_gfss, run_ssformer):
    run_train_base("--out base")
    for run, out in (
        (run_train_base, "base --resume"),
        (run_train_base, "new"),
        (run_gfss, "new"),
        (run_ssformer, "new --data voc"),
    ):
        with OutputDirectory(Path(out.split()[0])), pytest.raises(OSError, match="another job"):
            run(f"--out {out}")


def test_copy_of_a_training_image_in_validation_is_refused(run_train_base, run_ssformer, custom_dataset):
    Image.open(custom_dataset / "train/images/2.png").save(custom_dataset / "val/images/copy.bmp")
    shutil.copy(custom_dataset / "train/masks/2.png", custom_dataset / "val/masks/copy.png")
    for run in (run_train_base, run_ssformer):
        with pytest.raises(ValueError, match=r"val/copy.bmp \(the same image as train/2.png"):
            run(f"--data folder --root {custom_dataset}")


def test_void_flag_is_inherited_from_the_checkpoint(run_train_base, run_gfss, custom_dataset):
    expected = get_losses(run_train_base(f"--data folder --root {custom_dataset}"))
    for path in custom_dataset.glob("*/masks/*"):
        Image.fromarray(np.minimum(read_mask(path), 99)).save(path)
    with pytest.raises(ValueError, match="pass --void 99"):
        run_train_base(f"--data folder --root {custom_dataset}")
    assert get_losses(run_train_base(f"--data folder --root {custom_dataset} --void 99")) == expected
    assert run_gfss()["protocol"]["novel"] == ["a"]
    with pytest.raises(ValueError, match="--void is for --data folder"):
        run_train_base("--void 99")


@pytest.mark.curves
def test_missing_matplotlib_is_reported_and_training_continues(run_train_base, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    run_train_base("--out run")
    assert "curve.png needs matplotlib" in capsys.readouterr().out and Path("run/results.json").exists()


def test_exported_model_holds_no_path(run_train_base):
    run_train_base("--export shared.pt")
    assert str(Path.cwd()).encode() not in Path("shared.pt").read_bytes()
    assert Segmenter.load("shared.pt").matcher
