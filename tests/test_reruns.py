"""Output directories that are run again or read as labels, and what score.py must not score."""

import base64
import io
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import score
from engine import cli
from engine.files import read_json
from engine.labels.formats import read_split_directories
from engine.photos import formats, outputs, pipeline
from engine.photos.supports import read_supports
from models import Segmenter
from models.segmenter.masks import read_mask
from tests.helpers import (
    ROOT,
    make_synthetic_sample,
    make_synthetic_supports,
    raise_on_call,
    read_area_rows,
    read_table,
    write_files,
)


def save_scene(name, index):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    make_synthetic_sample(index, np.random.default_rng(index), (112, 84))[0].save(name)


def run_score(flags):
    return score.main(f"{flags} --device cpu --precision fp32".split())


@pytest.mark.parametrize("has_settings", [True, False])
def test_rerun_keeps_the_formats_and_pixel_size(run_predict, has_settings):
    save_scene("photos/a.png", 0)
    run_predict("photos --format objects,coco,labelme --pixel-size 0.5um --out out")
    if not has_settings:  # as in a directory of 0.7
        with closing(sqlite3.connect("out/.journal.db", isolation_level=None)) as db:
            db.execute("DROP TABLE settings")
    save_scene("photos/a.png", 1)
    save_scene("photos/b.png", 2)
    run_predict("photos --out out" + " --pixel-size 0.5um" * (not has_settings))
    run_predict("photos --format objects,coco,labelme --pixel-size 0.5um --out fresh")
    for name in ("areas.csv", "objects.csv", "coco.json", "labelme/a.json", "objects/b.png"):
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes(), name


def test_changed_image_of_earlier_run_is_removed_from_tables(run_predict):
    save_scene("photos/a.png", 0)
    save_scene("photos/b.png", 1)
    run_predict("photos --format objects --out out")
    save_scene("photos/a.png", 2)
    assert [x.image_path.name for x in read_split_directories([Path("out")]).samples[0]] == ["b.png"]
    run_predict("photos/b.png --out out")
    assert {row["photo"] for row in read_table("out/objects.csv") + read_area_rows(Path("out"))} == {"b.png"}


def test_correction_of_a_replaced_image_is_kept_and_is_in_no_table(run_predict, capsys):
    save_scene("photos/a.png", 0)
    run_predict("photos --format objects,coco --out out")
    Image.new("L", (112, 84), 9).save("out/masks/a.png")
    correction = Path("out/masks/a.png").read_bytes()
    save_scene("photos/a.png", 1)
    for _ in range(2):
        run_predict("photos --out out")
    run_predict("photos --format objects --out fresh")
    assert Path("out/masks/a.png").read_bytes() == correction
    assert "has changed since you edited masks/a.png" in capsys.readouterr().out
    actual, expected = (
        [(row["class"], row["pixels"]) for row in read_table(f"{x}/objects.csv")] for x in ("out", "fresh")
    )
    assert actual == expected
    [[sample]] = read_split_directories([Path("out")]).samples
    assert np.array_equal(sample.load_labels(), read_mask(Path("fresh/masks/a.png")))


def test_rerun_with_the_tools_counts_the_objects(run_predict, monkeypatch):
    save_scene("photos/a.png", 0)
    with monkeypatch.context() as without_tools:
        for module in (outputs, pipeline):
            without_tools.setattr(module, "HAS_TOOLS", False)
        assert "" in {row["objects"] for row in read_area_rows(run_predict("photos --out out"))}
    assert all(row["objects"].isdecimal() for row in read_area_rows(run_predict("photos --out out")))


def test_workers_reach_the_formats(run_predict, monkeypatch):
    save_scene("photos/a.png", 0)
    worker_counts = set()
    monkeypatch.setattr(formats, "prefetch", lambda *args, worker_count: worker_counts.add(worker_count) or map(*args))
    run_predict(f"photos --format objects,coco --workers {cli.get_core_share() + 1}")
    assert worker_counts == {cli.get_core_share() + 1}


def test_labeling_tools_get_a_file_that_they_open_for_each_image(run_predict):
    pixels = np.array(make_synthetic_sample(0, np.random.default_rng(0))[0])
    write_files(
        {
            "cmyk.jpg": Image.fromarray(pixels).convert("CMYK"),
            "deep.png": Image.fromarray(pixels[..., 0] * np.uint16(9)),
        }
    )
    tifffile.imwrite("set/stack.tif", np.stack([pixels, pixels[::-1]]))
    run_predict("set --format coco,labelme --out out")
    file_names = [image["file_name"] for image in read_json(Path("out/coco.json"))["images"]]
    assert file_names == ["cmyk.jpg", "deep.png", "stack-page001.png", "stack-page002.png"]
    assert np.array_equal(Image.open("out/pages/stack-page002.png"), pixels[::-1])
    for name in ("cmyk", "deep"):
        copy = base64.b64decode(read_json(Path(f"out/labelme/{name}.json"))["imageData"])
        assert Image.open(io.BytesIO(copy)).mode == "RGB"


def test_images_on_two_drives(run_predict, monkeypatch):
    def raise_as_on_windows(_):
        raise ValueError("Paths don't have the same drive")

    save_scene("photos/a.png", 0)
    run_predict("photos --out out")
    monkeypatch.setattr(formats, "find_common_directory", lambda _: None)
    run_predict("photos --format coco --out out")
    assert read_split_directories([Path("out/coco.json")]).samples[0][0].image_path == Path("photos/a.png").resolve()
    monkeypatch.setattr(os.path, "commonpath", raise_as_on_windows)
    with pytest.raises(ValueError, match="several drives"):
        run_predict("photos --out out")


def test_journal_is_opened_by_path_and_not_by_uri(run_predict, monkeypatch):
    save_scene("photos/a.png", 0)
    run_predict("photos --out out")
    calls = raise_on_call(monkeypatch, sqlite3, "connect", None)
    read_split_directories([Path("out")])
    assert calls == [(Path("out/.journal.db").resolve(),)]


def test_supports_labels_are_kept_in_its_mask_and_in_its_copys(run_predict, custom_dataset):
    mask = read_mask(custom_dataset / "val/masks/0.png")
    mask[40:50, 50:60] = 3  # which no model would predict
    Image.fromarray(mask).save(custom_dataset / "val/masks/0.png")
    run_predict(f"{custom_dataset}/val/images --support {custom_dataset}/val --only-new --out first")
    write_files({"copy.bmp": Image.open(custom_dataset / "val/images/0.png")})
    run_predict("set --ckpt first/model.pt --format probabilities --out second")
    for name in ("first/masks/0.png", "second/masks/copy.png"):
        assert np.array_equal(read_mask(Path(name))[mask != 255], mask[mask != 255])
    assert np.array_equal(tifffile.imread("second/probabilities/copy.tif").argmax(0), read_mask(Path(name)))


def test_predictions_never_replace_the_users_labels_in_training_data(run_predict, custom_dataset):
    mask = read_mask(custom_dataset / "train/masks/0.png")
    mask[40:50, 50:60] = 3
    Image.fromarray(mask).save(custom_dataset / "train/masks/0.png")
    run_predict(f"{custom_dataset}/train --support {custom_dataset}/val --only-new --out out")
    assert not (read_mask(Path("out/masks/images/0.png"))[40:50, 50:60] == 3).any()  # no label reaches a prediction
    assert np.array_equal(
        read_split_directories([Path("out")]).samples[0][0].load_labels()[mask != 255], mask[mask != 255]
    )
    supports = read_supports([custom_dataset / "train", Path("out")], None, None).statistics.class_pixel_counts
    assert {sample.mask_path.parent for sample in supports} == {custom_dataset / "train/masks"}


def test_predictions_that_an_editor_saved_again_are_not_scored(run_predict, custom_dataset):
    for index in range(3):
        save_scene(f"photos/{index}.png", 20 + index)
    run_predict(f"photos --support {custom_dataset}/val --only-new --out out")
    for path in Path("out/masks").iterdir():
        Image.open(path).convert("RGB").save(path)
    shutil.copytree("out/masks", "copied/masks"), shutil.copytree("photos", "copied/images")
    shutil.copy("out/classes.txt", "copied")
    assert all(sample.is_prediction for sample in read_split_directories([Path("out")]).samples[0])
    for directory in ("out", "copied"):
        with pytest.raises(ValueError, match="only unchanged predictions"):
            run_score(f"{directory} --ckpt out/model.pt")
        Path(directory, "checked.txt").write_text("1.png")
        results = run_score(f"{directory} --ckpt out/model.pt")
        assert (results["photos"], len(results["unchecked"])) == (1, 2)


def test_resized_and_recompressed_supports_are_not_scored(model):
    support, other = (Image.open(ROOT / f"examples/labelled/{index}.jpg") for index in (0, 1))
    mask = np.zeros(support.size[::-1], np.uint8)
    mask[200:400, 300:500] = 1
    model.add_classes([support], [mask], ["fruit"], quick=True)
    model.save("model.pt")
    images = {
        "compressed.jpg": support,
        "small.jpg": support.reduce(4),
        "large.png": support.resize((1000, 750)),
        "other.jpg": other,
    }
    write_files({f"images/{name}": image for name, image in images.items()} | {"classes.txt": "background\nfruit"})
    write_files({f"masks/{name[:-4]}.png": Image.fromarray(mask).resize(x.size, 0) for name, x in images.items()})
    results = run_score("set --ckpt model.pt")
    assert results["left_out"] == ["set/compressed.jpg", "set/large.png", "set/small.jpg"] and results["photos"] == 1


@pytest.mark.parametrize("name", ["a\nb", "a\tb", "a\x0cb", "a\u2028b", "a\x00"])
def test_class_name_with_a_control_character_is_refused(model, name):
    with pytest.raises(ValueError, match="control character"):
        model.add_classes(*make_synthetic_supports([0], [1]), [name], quick=True)
    image = Image.new("RGB", (9, 9))
    shape = {"label": name, "points": [[0, 0], [8, 0], [8, 8]]}
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": name}]}
    directories = [
        write_files({"a.png": image, "a.json": json.dumps({"shapes": [shape], "imagePath": "a.png"})}, "labelme"),
        write_files({"coco.json": json.dumps(coco)}, "coco"),
    ]
    if "\n" not in name:
        files = {
            "images/a.png": image,
            "masks/a.png": Image.new("L", (9, 9), 1),
            "classes.txt": f"background\n{name}\nc",
        }
        directories.append(write_files(files))
    for directory in directories:
        with pytest.raises(ValueError, match="control character"):
            read_split_directories([directory])


def test_earlier_checkpoints_name_with_a_newline_takes_one_line(run_predict, base_checkpoint):
    model = Segmenter.load(base_checkpoint)
    model.classes[1] = model.base_classes[1] = "two\nlines"
    model.save("model.pt")
    save_scene("photos/a.png", 0)
    assert len((run_predict("photos --ckpt model.pt") / "classes.txt").read_text().splitlines()) == len(model.classes)
