import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import data
import gfss
import table
import train_base
from engine.fewshot import protocol
from engine.fewshot.report import ROWS, has_converged, read_results, read_sheet
from engine.files import read_json
from engine.output_directory import OutputDirectory
from tests.helpers import SimulatedCrash, raise_on_call, write_voc

SMALL = "--preset reduced --size 64 --epochs 2 --runs 2 --steps 3 --device cpu --precision fp32"


@pytest.fixture
def make_table(tiny_models, tmp_path, monkeypatch):
    """The scripts run in this process, where the models are tiny."""
    write_voc(tmp_path / "datasets", val=30)
    monkeypatch.setattr(table, "run_script", lambda name, flags: importlib.import_module(name[:-3]).main(flags))
    return lambda flags: table.main(f"{SMALL} {flags}".split())


def test_default_is_the_papers_whole_table():
    args = table.parse_args([])
    assert (args.recipe, args.size, args.queries, args.runs, args.rows) == ("paper", 448, 100, 5, list(ROWS))
    assert len(ROWS) == 8


def test_table_and_figures_hold_each_rows_own_results(make_table, tiny_resnet, monkeypatch):
    make_table("--rows dinov2-mask")
    group_into_batches = protocol.group_into_batches  # another stride may group the queries in another order
    monkeypatch.setattr(protocol, "group_into_batches", lambda *args: group_into_batches(*args)[::-1])
    out = make_table("--rows resnet34-upernet")
    lines = (out / "table.md").read_text("utf-8").splitlines()
    assert "`paper` adapts the UPerNet decoder in 3 steps at 0.01." in lines[0] and "Transformer decoder in" in lines[0]
    assert "`tokens` adapts the Mask Transformer decoder in 3 steps at 1.0." in lines[0]
    for place, row in enumerate(["resnet34-upernet", "dinov2-mask"]):
        results = [read_json(out / row / f"{shots}shot/results.json") for shots in (1, 5)]
        assert [(x["protocol"]["dec"], x["protocol"]["shots"]) for x in results] == [
            (row.split("-")[1], n) for n in (1, 5)
        ]
        _, *method_lines = (line for line in lines if ROWS[row] in line)
        for method, line in zip(["paper", "match", "tokens"][: 2 + place], method_lines, strict=True):
            expected = [x["methods"][method][key] for x in results for key in ("base", "novel", "mean")]
            assert [float(cell.split()[0]) for cell in line.split("|")[2:-1]] == pytest.approx(expected, abs=0.051)
            number = list(results[1]["methods"]).index(method)
            shown, own = read_sheet(out / f"5shot-{method}.png"), read_sheet(out / row / "5shot/predictions.png")
            assert np.array_equal(shown[:3], own[:3]) and np.array_equal(
                shown[3 if method == "tokens" else 3 + place], own[4 + number]
            )
    assert len(Image.open(out / "chart.png").getcolors(2**16)) > 2


def test_interrupted_table_resumes_without_repeating(make_table, monkeypatch):
    trainings, scorings = (
        raise_on_call(monkeypatch, train_base, "train_matcher", 0),
        raise_on_call(monkeypatch, gfss, "evaluate", 2),
    )
    with pytest.raises(SimulatedCrash):
        make_table("--rows dino-linear")
    first = (make_table("--rows dino-linear") / "table.md").read_text("utf-8")
    assert (make_table("--rows dino-linear") / "table.md").read_text("utf-8") == first
    assert (len(trainings), len(scorings)) == (1, 3)
    with pytest.raises(FileExistsError, match="started with --size 64"):
        make_table("--rows dinov2-linear --size 96 --out runs/table-reduced")
    Path("other.txt").write_text("val_00")
    with pytest.raises(FileExistsError, match="other images"):
        make_table("--rows dinov2-linear --val-list other.txt --resume")
    with pytest.raises(FileExistsError, match="--epochs 2"):
        make_table("--rows dino-linear --epochs 3")


def test_benchmarks_row_is_the_mean_over_its_folds_beside_the_published(make_table, monkeypatch):
    monkeypatch.setattr(data, "VOC_CLASSES", data.VOC_CLASSES[:8])
    monkeypatch.setattr(data, "PASCAL_5I", [["aeroplane", "bird"], ["bicycle", "boat"]])
    out = make_table("--fold all --method paper,diam --epochs 4")
    table = (out / "table.md").read_text("utf-8")
    folds = [read_json(out / f"fold{fold}/dinov2-linear/5shot/results.json") for fold in (0, 1)]
    assert [fold["protocol"]["novel"] for fold in folds] == data.PASCAL_5I
    runs = np.mean([[run["novel"] for run in fold["methods"]["diam"]["runs"]] for fold in folds], 0)
    [line] = (line for line in table.splitlines() if "`diam` | 5" in line)
    assert line.split("|")[-3].strip() == f"{runs.mean():.1f} ± {runs.std(ddof=1):.1f}"
    assert "| DIaM | 70.9 | 35.1 | 70.9 | 55.3 |" in table.partition("## Published")[2]


def test_second_job_on_the_same_row_is_refused(make_table):
    with OutputDirectory(Path("out/dino-linear")):
        with pytest.raises(OSError, match="another job"):
            make_table("--rows dino-linear --out out")
        assert (make_table("--rows dinov2-linear --out out") / "table.md").exists()


def test_script_that_fails_ends_the_table_with_its_message(voc, capfd):
    with pytest.raises(SystemExit, match="1"):
        table.main(["--device", "nowhere"])
    assert "no device nowhere" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("mious", "converged"),
    [([40, 48, 49, 50, 50], True), ([20, 30, 47, 49, 50], False), ([50], False), ([0, 0], False)],
)
def test_late_improvement_is_marked_unconverged(mious, converged):
    assert has_converged([{"step": 10 * epoch, "miou": miou} for epoch, miou in enumerate(mious, 1)]) == converged


def test_what_0_5_called_paper_under_a_mask_transformer_is_reported_as_tokens():
    protocol = {"dec": "mask", "lr": 1, "steps": 100, "base_training": {}}
    Path("old.json").write_text(json.dumps({"protocol": protocol, "methods": {"paper": 1, "released": 2, "match": 3}}))
    assert read_results(Path("old.json"))["methods"] == {"tokens": 1, "paper": 2, "match": 3}
