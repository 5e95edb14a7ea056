import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import score
from engine.files import read_json
from models import Segmenter
from models.segmenter.masks import read_mask
from tests.conftest import bind_script

run = bind_script(score.main, "--device cpu --precision fp32")


@pytest.fixture
def out(run_predict, custom_dataset):
    return run_predict(f"{custom_dataset}/val/images --support {custom_dataset}/train --out out")


def test_scores_match_scikit_learn_in_any_class_order(out, custom_dataset):
    order = np.array([0, 7, 6, 5, 4, 3, 2, 1, *range(8, 256)], np.uint8)
    target = np.concatenate([read_mask(custom_dataset / f"val/masks/{i}.png").ravel() for i in range(5)])
    actual = np.concatenate([read_mask(out / f"masks/{i}.png").ravel() for i in range(5)])
    target, actual = order[target[target != 255]], order[np.maximum(actual, 15)[target != 255] - 15]
    for mask in custom_dataset.glob("val/masks/*"):
        Image.fromarray(order[read_mask(mask)]).save(mask)
    (custom_dataset / "classes.txt").write_text("\n".join(["Background", *"GFEDCBA"]))
    run(f"{custom_dataset}/val --ckpt out/model.pt --out scores")
    results = read_json(Path("scores/results.json"))
    oracles = {"iou": metrics.jaccard_score, "precision": metrics.precision_score, "recall": metrics.recall_score}
    for key, oracle in oracles.items():
        assert list(results[key].values()) == pytest.approx(100 * oracle(target, actual, average=None))
    assert results["miou"] == pytest.approx(np.mean(list(results["iou"].values())[1:]))
    _, *rows = csv.reader(Path("scores/confusion.csv").read_text("utf-8-sig").splitlines())
    assert np.array_equal([list(map(int, row[1:])) for row in rows], metrics.confusion_matrix(target, actual))
    assert len(list(Path("scores/worst").iterdir())) == 5
    assert list(results["worst"].values()) == sorted(results["worst"].values())
    with pytest.raises(FileExistsError, match=r"results\.json"):
        run(f"{custom_dataset}/val --ckpt out/model.pt --out scores")


def test_supports_are_excluded_by_content(out, custom_dataset, capsys):
    before = run(f"{custom_dataset}/val --ckpt out/model.pt")
    Image.open(custom_dataset / "train/images/3.png").save(custom_dataset / "val/images/renamed.bmp")
    shutil.copy(custom_dataset / "train/masks/3.png", custom_dataset / "val/masks/renamed.png")
    after = run(f"{custom_dataset}/val --ckpt out/model.pt")
    assert (after["left_out"], after["iou"]) == (["val/renamed.bmp"], before["iou"])
    assert "1 images were supports" in capsys.readouterr().out
    with pytest.raises(ValueError, match="every image"):
        run(f"{custom_dataset}/train --ckpt out/model.pt")


def test_unknown_class_scores_zero_and_no_known_one_is_refused(base_checkpoint, custom_dataset):
    with pytest.raises(ValueError, match="knows none"):
        run(f"{custom_dataset}/val --ckpt {base_checkpoint}")
    (custom_dataset / "classes.txt").write_text("\n".join(["background", *"abcde", "bus", "car"]))
    scores = run(f"{custom_dataset}/val --ckpt {base_checkpoint}")["iou"]
    assert scores["a"] == 0 and scores["bus"] > 60


def test_without_a_background_other_classes_are_errors(tiny_models, custom_dataset):
    model = Segmenter("swin-t", "mlp", ["wall", "a", "sky"], 64)
    model.decoder.conv_seg.bias.data[2] = 100
    model.save("model.pt")
    (custom_dataset / "classes.txt").write_text("\n".join(["wall", *"abcdefg"]))
    assert run(f"{custom_dataset}/val --ckpt model.pt")["recall"]["wall"] == 0


def correct_the_first(out, place):
    if place == "coco.json":
        content = read_json(out / place)
        (out / place).write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))
    elif place == "labelme":
        content = read_json(out / "labelme/0.json")
        (out / "labelme/0.json").write_text(json.dumps(content | {"shapes": content["shapes"][1:]}))
    else:
        mask = Image.open(out / "masks/0.png")
        mask.paste(2, (0, 0, 9, 9))
        mask.save(out / "masks/0.png")


@pytest.mark.parametrize("place", ["", "labelme", "coco.json"])
def test_predictions_are_scored_only_after_correction_or_review(out, run_predict, custom_dataset, place):
    run_predict(f"{custom_dataset}/val/images --ckpt out/model.pt --out out --format labelme,coco")
    flags = f"{out / place} --ckpt out/model.pt"
    with pytest.raises(ValueError, match=r"(?s)unchanged predictions.*checked\.txt"):
        run(flags)
    correct_the_first(out, place)
    (out / "checked.txt").write_text("3.png\r\n")
    results = run(flags)
    assert (results["photos"], len(results["unchecked"])) == (2, 3)


def test_copied_prediction_is_recognized(out, custom_dataset):
    shutil.copytree(out / "masks", custom_dataset / "val/masks", dirs_exist_ok=True)
    shutil.copy(out / "classes.txt", custom_dataset)
    with pytest.raises(ValueError, match="unchanged predictions"):
        run(f"{custom_dataset}/val --ckpt out/model.pt")


def test_class_0_is_not_averaged_and_a_class_that_is_never_drawn_is(out, custom_dataset):
    for mask in custom_dataset.glob("val/masks/*"):
        Image.fromarray(np.where(read_mask(mask) == 7, np.uint8(0), read_mask(mask))).save(mask)
    results = run(f"{custom_dataset}/val --ckpt out/model.pt")
    assert results["iou"]["g"] == 0 and results["miou"] == pytest.approx(
        np.mean([results["iou"][x] for x in "abcdefg"])
    )
