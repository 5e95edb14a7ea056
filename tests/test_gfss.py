import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import gfss
from engine.fewshot import adaptation
from engine.metric import ConfusionMatrix
from models import Segmenter
from models.segmenter.masks import build_label_lookup_table, read_mask
from tests.helpers import SimulatedCrash, compute_iou, have_equal_weights, raise_on_call


def test_writes_results_and_figure_for_latest_run(run_train_base, run_gfss, capsys):
    run_train_base("--out older")
    run_train_base("--out latest --dec mask")
    run_gfss("--out run")
    results, printed = json.loads(Path("run/results.json").read_text()), capsys.readouterr().out
    scores = results["methods"]["paper"]
    assert f"latest base run: {Path('latest/best.pt').resolve()}" in printed
    assert f"novel {scores['novel']:.1f} +- {scores['std']['novel']:.1f}" in printed
    assert printed.count("fallbacks") == 1
    assert results["protocol"]["top_ups"] == sum(len(ids) for run in results["supports"] for ids in run)
    assert results["protocol"]["queries_scored"] == [20, 20]
    assert scores["mean"] == pytest.approx((scores["base"] + scores["novel"]) / 2)
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == [
        "predictions.png",
        "results.json",
        "settings.json",
    ]


def test_defaults_are_the_released_codes_beside_the_matcher(run_train_base, run_gfss):
    args = gfss.parse_args([])
    assert (args.shots, args.runs, args.queries) == (1, 5, 100)
    run_train_base()
    results = gfss.main(["--runs", "1", "--device", "cpu"])
    assert list(results["methods"]) == ["paper", "match"]
    assert (results["methods"]["paper"]["lr"], results["methods"]["paper"]["steps"]) == (0.01, 300)


def test_tokens_learns_novel_classes_and_keeps_base_classes(run_train_base, run_gfss):
    run_train_base("--dec mask --epochs 30")
    results = run_gfss("--runs 1 --queries all --steps 100 --method paper,tokens")
    assert [(x["lr"], x["steps"]) for x in results["methods"].values()] == [(1, 100), (0.01, 100)]
    assert results["methods"]["tokens"]["novel"] > 50
    assert results["methods"]["tokens"]["base"] > results["base_before"] - 3
    run_train_base("--dec mask --recipe paper")
    assert run_gfss("--runs 1 --method tokens")["methods"]["tokens"]["lr"] == 0.03


def test_fast_methods_are_printed_before_paper_under_mask_transformer(run_train_base, run_gfss, monkeypatch, capsys):
    run_train_base("--dec mask")
    assert list(run_gfss()["methods"]) == ["match", "tokens", "paper"]
    printed = capsys.readouterr().out
    parts = ("starting weights are ours", "match: base", "tokens: base", "pass --method match,tokens", "paper: base")
    assert list(map(printed.index, parts)) == sorted(map(printed.index, parts))
    run_train_base()
    with pytest.raises(ValueError, match="tokens cannot adapt the linear"):
        run_gfss("--method tokens")


def test_papers_recipe_starts_a_mask_transformer_at_random(run_train_base):
    for recipe, is_identity in (("fast", True), ("paper", False)):
        run_train_base(f"--dec mask --recipe {recipe} --out {recipe}")
        projection = Segmenter.load(f"{recipe}/best.pt").decoder.proj_patch
        assert torch.allclose(projection, torch.eye(len(projection)), atol=0.05) == is_identity


def test_method_scores_do_not_depend_on_other_methods(base_checkpoint, run_gfss):
    together = run_gfss("--method match,diam,paper --runs 1 --steps 20")["methods"]
    for method, scores in together.items():
        assert run_gfss(f"--method {method} --runs 1 --steps 20")["methods"] == {method: scores}
    assert together["match"]["novel"] > 70


@pytest.mark.parametrize("size", [112, 56])  # at the smaller size, the images have detail to spare
def test_match_scores_what_add_classes_and_predict_give(run_train_base, run_gfss, voc, size):
    run_train_base(f"--recipe fast --lr 0.1 --epochs 15 --size {size} --out base")
    base = "base/best.pt"
    results = run_gfss("--method match --runs 1 --queries all --shots 2")
    [[ids]], val = results["supports"], {sample.id: sample for sample in data.read_dataset("voc", voc).val}
    model, names = Segmenter.load(base, None, "cpu", "fp32"), results["protocol"]["novel"]
    masks = [build_label_lookup_table(list(range(6))).take(val.pop(name).load_labels()) for name in list(ids)]
    model.add_classes([Image.open(voc / f"JPEGImages/{name}.jpg") for name in ids], masks, names, quick=True)
    labels = np.array([0, *range(6, 21), *range(1, 6)])
    actual = np.concatenate([labels[np.array(model.predict(Image.open(x.image_path)))].ravel() for x in val.values()])
    target = np.concatenate([sample.load_labels().ravel() for sample in val.values()])
    expected = [100 * compute_iou(actual, target, label) for label in range(1, 8)]
    assert [results["methods"]["match"]["iou"][x] for x in [*names, "bus", "car"]] == pytest.approx(expected, abs=0.01)


def test_checkpoint_without_a_matcher_runs_the_papers_method_and_can_be_given_one(run_train_base, run_gfss):
    run_train_base("--out run")
    whole = Path(shutil.copy("run/best.pt", "whole.pt"))
    model = Segmenter.load(whole, None, "cpu", "fp32")
    model.matcher = None
    model.save("run/best.pt")
    assert list(run_gfss()["methods"]) == ["paper"]
    with pytest.raises(ValueError, match="--resume adds one"):
        run_gfss("--method match")
    run_train_base("--out run --resume")
    assert have_equal_weights("run/best.pt", whole)


def test_novel_classes_by_name(run_train_base, run_gfss, custom_dataset):
    run_train_base(f"--data folder --root {custom_dataset} --novel e,b")
    assert run_gfss()["protocol"]["novel"] == ["e", "b"]
    assert list(run_gfss("--novel b")["methods"]["match"]["iou"]) == ["ground", *"acdfg", "b"]
    for flags, message in {
        "--novel a": "was trained on a",
        "--novel A": "was trained on A",
        "--novel z": 'no class "z"',
    }.items():
        with pytest.raises(ValueError, match=message):
            run_gfss(flags)


def test_leaked_classes_and_images_are_detected_under_any_name(run_train_base, run_gfss, custom_dataset):
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", "caf\u00e9", *"bcdefg"]), "utf-8")
    run_train_base(f"--data folder --root {custom_dataset} --novel B")
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", "CAFE\u0301", *"bcdefg"]), "utf-8")
    assert run_gfss()["protocol"]["novel"] == ["b"]
    with pytest.raises(ValueError, match="was trained on"):
        run_gfss("--novel CAFE\u0301")
    for part in ("images", "masks"):
        (custom_dataset / "train" / part / "3.png").rename(custom_dataset / "val" / part / "moved.png")
    with pytest.raises(ValueError, match=r"moved.png \(the same image as train/3.png"):
        run_gfss()


def test_reordered_class_list_is_refused(run_train_base, run_gfss, custom_dataset):
    run_train_base(f"--data folder --root {custom_dataset}")
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", *"abcdegf"]))
    with pytest.raises(ValueError, match="other classes"):
        run_gfss()


def test_model_of_one_dataset_is_scored_on_another(base_checkpoint, run_gfss, custom_dataset):
    scores = run_gfss(f"--data folder --root {custom_dataset} --novel a,b --method match --queries all")
    assert list(scores["methods"]["match"]["iou"])[-3:] == ["tvmonitor", "a", "b"]


def test_scores_are_those_of_each_adapted_model_on_its_own_queries(run_train_base, run_gfss, voc, monkeypatch):
    run_train_base("--recipe fast --lr 0.03 --out base")
    load_heads, actual = adaptation.load_heads, {}

    def record_heads(task, method):
        actual.update(plan=task.episodes_by_run, heads=load_heads(task, method))
        return actual["heads"]

    monkeypatch.setattr(adaptation, "load_heads", record_heads)
    results = run_gfss("--lr 0.05 --steps 30")
    model, labels = Segmenter.load("base/best.pt", None, "cpu", "fp32"), np.array([0, *range(6, 21), *range(1, 6)])
    model.decoder.grow(5)
    for run, (episodes, scores) in enumerate(zip(actual["plan"], results["methods"]["paper"]["runs"])):
        pairs = []
        for number, episode in enumerate(episodes):
            weight, bias = actual["heads"][run, number].values()
            model.decoder.classifier.load_state_dict({"weight": weight[..., None, None], "bias": bias[:, 0]})
            for query in episode.queries:
                target = read_mask(query.mask_path)
                pairs.append(
                    np.stack([target, labels[np.array(model.predict(Image.open(query.image_path)))]])[:, target != 255]
                )
        pixels = np.concatenate(pairs, 1)
        ious = [100 * (pixels == c).all(0).sum() / (pixels == c).any(0).sum() for c in range(1, 6)]
        assert scores["novel"] == pytest.approx(np.mean(ious), abs=0.01)


@pytest.mark.parametrize(("queries", "sets", "scored"), [("1", 20, 20), ("all", 1, 15)])
def test_queries_for_each_support_set(run_train_base, run_gfss, queries, sets, scored):
    run_train_base()
    results = run_gfss(f"--runs 1 --queries {queries}")
    assert (len(results["supports"][0]), results["protocol"]["queries_scored"]) == (sets, [scored])


def test_runs_supports_depend_on_the_seed_alone(run_train_base, run_gfss):
    run_train_base("--no-matcher")
    three = run_gfss("--runs 3 --shots 2")
    batched = run_gfss("--runs 5 --shots 2 --batch 4")
    assert batched["methods"]["paper"]["runs"][2] == pytest.approx(three["methods"]["paper"]["runs"][2], abs=0.02)
    assert three["supports"] != run_gfss("--runs 3 --shots 2 --steps 1 --seed 1")["supports"]
    run_train_base("--enc dino --dec mask --batch 3")
    other_model = run_gfss("--runs 4 --shots 2 --method match")
    assert three["supports"] == batched["supports"][:3] == other_model["supports"][:3]
    assert three["supports"][0] != three["supports"][1]


def test_interrupted_run_resumes_from_last_support_set(run_train_base, run_gfss, monkeypatch):
    run_train_base()
    whole = run_gfss("--out whole")
    calls = raise_on_call(monkeypatch, gfss, "adapt", 3)
    with pytest.raises(SimulatedCrash):
        run_gfss()
    assert run_gfss()["methods"] == whole["methods"]
    assert len(calls) == sum(map(len, whole["supports"])) + 1
    assert run_gfss("--resume")["methods"] == whole["methods"]
    assert len(calls) == sum(map(len, whole["supports"])) + 1


def test_crash_at_any_write_counts_no_query_twice(run_train_base, run_gfss, monkeypatch):
    run_train_base()
    monkeypatch.setattr(gfss, "SAVE_INTERVAL", 6)
    whole = run_gfss("--runs 1 --out whole")
    for call in range(1, 9):
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            raise_on_call(patch, os, "replace", call)
            run_gfss(f"--runs 1 --out broken{call}")
        resumed = run_gfss(f"--runs 1 --out broken{call} --resume")
        assert (resumed["methods"], resumed["base_before"]) == (whole["methods"], whole["base_before"])


def test_progress_that_other_code_saved_is_discarded(run_train_base, run_gfss, monkeypatch, capsys):
    run_train_base()
    script = Path(shutil.copy(gfss.__file__, "gfss.py"))
    monkeypatch.setattr(gfss, "__file__", str(script))
    raise_on_call(monkeypatch, gfss, "summarize_runs", 1)  # every head and score is saved by then
    with pytest.raises(SimulatedCrash):
        run_gfss("--lr 0.1 --out run")
    compute_loss = gfss.compute_loss
    monkeypatch.setattr(gfss, "compute_loss", lambda *args: 20 * compute_loss(*args))
    script.write_text(script.read_text() + "# edited")
    assert run_gfss("--lr 0.1 --out run")["methods"] == run_gfss("--lr 0.1 --out edited")["methods"]
    assert capsys.readouterr().out.count("The code has changed") == 1


def test_interrupted_run_is_not_continued_with_another_model(run_train_base, run_gfss, monkeypatch):
    run_train_base("--out first")
    raise_on_call(monkeypatch, gfss, "adapt", 2)
    with pytest.raises(SimulatedCrash):
        run_gfss("--out run")
    run_train_base("--out second --seed 1")
    with pytest.raises(FileExistsError):
        run_gfss("--out run")


def test_no_method_reads_a_querys_labels(base_checkpoint, run_gfss, voc, monkeypatch):
    actual, add = [], ConfusionMatrix.add
    monkeypatch.setattr(
        ConfusionMatrix, "add", lambda self, target, labels: actual.append(labels) or add(self, target, labels)
    )
    flags = "--runs 1 --queries all --method paper,diam,match"
    [[supports]] = run_gfss(flags)["supports"]
    for sample in data.read_dataset("voc", voc).val:
        if sample.id not in supports:
            Image.fromarray(np.flipud(read_mask(sample.mask_path))).save(sample.mask_path)
    run_gfss(flags)
    torch.testing.assert_close(actual[: len(actual) // 2], actual[len(actual) // 2 :], rtol=0, atol=0)


def test_invalid_protocol_is_refused(run_train_base, run_gfss):
    with pytest.raises(FileNotFoundError, match=r"train_base\.py first"):
        run_gfss()
    run_train_base("--fold none --out all")
    run_train_base()
    Path("list.txt").write_text("train_03\nval_00\n")
    for flags, message in {
        "--fold 1": "has seen the novel classes of fold 1",
        "--ckpt all/best.pt": "no held-out classes",
        "--val-list list.txt": "share 1 images: train_03",
        "--shots 5": "aeroplane is in 4 validation images",
        "--shots 4": "leaves no query",
    }.items():
        with pytest.raises(ValueError, match=message):
            run_gfss(flags)
    run_train_base("--dec mask")
    with pytest.raises(ValueError, match="diam cannot adapt the mask"):
        run_gfss("--method diam")
