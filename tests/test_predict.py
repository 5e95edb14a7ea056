import sys
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import predict as script
from bench.timing import measure_peak_memory
from engine.photos import pipeline
from models import Segmenter
from models.segmenter.masks import read_mask
from tests.helpers import (
    COLORS,
    compute_iou,
    encode_png_header,
    make_synthetic_sample,
    read_area_rows,
    read_class_names,
    read_mask_files,
    write_files,
)

IMAGE = make_synthetic_sample(0, np.random.default_rng(1))[0]


linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def test_supports_and_images_produce_all_outputs(run_predict, custom_dataset, capsys):
    out = run_predict(f"{custom_dataset}/val/images --support {custom_dataset}/train --out out")
    printed, model = capsys.readouterr().out, Segmenter.load(out / "model.pt", None, "cpu", "fp32")
    assert read_class_names(out) == model.classes and model.classes[-8:] == ["tvmonitor", *"abcdefg"]
    assert all(float(line.split()[2]) > 60 for line in printed.split("held-out IoU\n")[1].splitlines()[:7])
    for i in range(5):
        image, mask = Image.open(custom_dataset / f"val/images/{i}.png"), Image.open(out / f"masks/{i}.png")
        assert mask.mode == "P" and np.mean(np.equal(mask, model.predict(image))) > 0.999
        assert compute_iou(np.array(mask) - 15, read_mask(custom_dataset / f"val/masks/{i}.png"), 1 + i) > 0.7
        assert Image.open(out / f"overlays/{i}.jpg").height > image.height
        rows = {row["class"]: row for row in read_area_rows(out) if row["photo"] == f"{i}.png"}
        assert [int(row["pixels"]) for row in rows.values()] == mask.histogram()[: len(model.classes)]
        assert sum(float(row["percent"]) for row in rows.values()) == pytest.approx(100, abs=0.01)
        assert 0.5 < float(rows["abcde"[i]]["confidence"]) <= 1
    assert Image.open(out / "contact_sheet.jpg").width > 5 * 224
    assert read_mask_files(run_predict(f"{custom_dataset}/val/images --ckpt out/model.pt")) == read_mask_files(out)


def test_bf16_gives_nearly_the_same_masks(run_predict, custom_dataset):
    outs = (
        run_predict(f"{custom_dataset}/val/images --support {custom_dataset}/train --precision {x} --out {x}")
        for x in ("fp32", "bf16")
    )
    assert np.mean(np.equal(*(read_mask(out / "masks/0.png") for out in outs))) > 0.98


def test_confidence_is_the_mean_probability(run_predict, base_checkpoint):
    out, model = run_predict(f"{write_files({'a.png': IMAGE})}"), Segmenter.load(base_checkpoint, None, "cpu", "fp32")
    top = model(model.preprocess(IMAGE)).softmax(1).amax(1, keepdim=True).detach()
    top, labels = torch.nn.functional.interpolate(top, (84, 112), mode="bilinear")[0, 0], read_mask(out / "masks/a.png")
    for row in (row for row in read_area_rows(out) if row["pixels"] != "0"):
        assert float(row["confidence"]) == pytest.approx(
            top.numpy()[labels == read_class_names(out).index(row["class"])].mean(), abs=0.01
        )


def test_only_new_keeps_the_supports_own_values(run_predict, custom_dataset):
    out = run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --only-new")
    assert read_class_names(out) == ["ground", *"abcdefg"]
    assert sorted(read_mask_files(out)) == [f"images/{i}.png" for i in range(5)]
    assert np.mean(read_mask(out / "masks/images/0.png") == read_mask(custom_dataset / "val/masks/0.png")) > 0.8
    with pytest.raises(ValueError, match="no class"):
        run_predict(f"{custom_dataset}/val --only-new")


@pytest.mark.parametrize("classes", [["ground", *"abcd", "Car", "bus", "g"], ["sofa", "background", *"bcdefg"]])
def test_only_new_keeps_label_values_for_any_names(run_predict, custom_dataset, classes):
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", *"hijklmn"]))
    earlier = run_predict(f"{custom_dataset}/val/images/0.png --support {custom_dataset}/val") / "model.pt"
    (custom_dataset / "classes.txt").write_text("\n".join(classes))
    assert read_class_names(
        run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --only-new --ckpt {earlier}")
    ) == [*classes, *"hijklmn"]
    out = run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --only-new")
    assert read_class_names(out) == classes
    for i in (0, 4):
        assert (
            compute_iou(
                read_mask(out / f"masks/images/{i}.png"), read_mask(custom_dataset / f"val/masks/{i}.png"), 1 + i
            )
            > 0.7
        )


def test_each_page_and_each_still_format_gets_a_mask_and_other_files_are_reported(run_predict, capsys):
    directory = write_files(
        {f"{suffix}.{suffix}": IMAGE for suffix in ("jfif", "ppm", "jp2", "gif")} | {"raw.cr2": "x"}
    )
    IMAGE.save(directory / "stack.tif", save_all=True, append_images=[IMAGE.resize((30, 20))])
    out = run_predict("set")
    assert set(read_mask_files(out)) == {
        f"{name}.png" for name in ("jfif", "ppm", "jp2", "gif", "stack-page001", "stack-page002")
    }
    assert Image.open(out / "masks/stack-page002.png").size == (30, 20)
    assert "raw.cr2" in capsys.readouterr().out


def test_class_without_support_pixels_is_reported(run_predict, custom_dataset, capsys):
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", *"abcdefg", "bus", "zebra"]))
    out = run_predict(f"{custom_dataset}/val --support {custom_dataset}/train")
    assert capsys.readouterr().out.count("not learned") == 2
    assert {row["pixels"] for row in read_area_rows(out) if row["class"] == "zebra"} == {"0"}


def test_every_image_gets_its_own_mask_of_its_size(run_predict):
    sizes = {"a.jpg": (9, 9), "a.png": (333, 500), "sub/a.jpg": (648, 888), "a.jpg.png": (20, 9), "é f.JPG": (50, 40)}
    sizes |= {"b.webp": (30, 31), "c.tif": (900, 40), "x" * 240 + ".png": (11, 12)}
    litter = dict.fromkeys(["._a.jpg", ".DS_Store", "Thumbs.db", ".git/a.png", "notes.txt"], "x")
    out = run_predict(f"{write_files({name: IMAGE.resize(size) for name, size in sizes.items()} | litter)} set/a.jpg")
    assert {row["photo"]: Image.open(out / row["mask"]).size for row in read_area_rows(out)} == sizes
    assert {"a.png.png", "sub/a.png", "é f.png"} < set(read_mask_files(out))


def test_names_that_look_like_formulas_stay_text(run_predict, custom_dataset):
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", "=1+1", *"bcdefg"]))
    out = run_predict(f"{write_files({'=cmd().png': IMAGE})} --support {custom_dataset}/train")
    assert ("'=cmd().png", "'=1+1") in {(row["photo"], row["class"]) for row in read_area_rows(out)}
    assert "=1+1" in read_class_names(out)


def test_invalid_images_are_reported_and_others_are_predicted(run_predict, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as cli.run sets it
    directory = write_files(
        {f"{i}.jpg": IMAGE for i in range(5)} | {"huge.png": encode_png_header(16_000, 16_000), "x.heic": "x"}
    )
    (directory / "2.jpg").write_bytes((directory / "2.jpg").read_bytes()[:-300])
    with pytest.raises(OSError, match=r"(?s)3 of 7.*2\.jpg cannot be read.*huge\.png is 16000x16000, past.*x\.heic"):
        run_predict("set --out out")
    assert sorted(read_mask_files(Path("out"))) == ["0.png", "1.png", "3.png", "4.png"]
    assert len({row["photo"] for row in read_area_rows(Path("out"))}) == 4


def test_rerun_after_fixing_support_uses_same_directory(run_predict, custom_dataset):
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", "background", *"bcdefg"]))
    with pytest.raises(ValueError, match='"background" is'):
        run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --out out")
    (custom_dataset / "classes.txt").write_text("\n".join(["ground", *"abcdefg"]))
    assert len(read_mask_files(run_predict(f"{custom_dataset}/val --support {custom_dataset}/train --out out"))) == 5


def test_ssformer_checkpoint_predicts_and_refuses_supports(run_predict, run_ssformer, custom_dataset):
    run_ssformer("--data voc --out swin")
    out = run_predict(f"{write_files({'a.png': IMAGE})} --ckpt swin/best.pt")
    assert (
        np.mean(read_mask(out / "masks/a.png") == Segmenter.load("swin/best.pt", None, "cpu", "fp32").predict(IMAGE))
        > 0.99
    )
    with pytest.raises(ValueError, match="no matcher"):
        run_predict(f"set --ckpt swin/best.pt --support {custom_dataset}/train")


def make_small_object(size, x, y, color, side=20):
    labels = np.zeros(size[::-1], np.uint8)
    labels[y : y + side, x : x + side] = 1
    return Image.fromarray(COLORS[[0, color]][labels]), labels


def test_tiles_preserve_small_objects(run_predict):
    image, target = make_small_object((1500, 1000), 700, 480, color=6, side=42)
    write_files({"a.png": image})
    whole, tiled = (read_mask(run_predict(f"set {flags}") / "masks/a.png") == 1 for flags in ("", "--tile 112"))
    assert compute_iou(whole, target, 1) < 0.1 and compute_iou(tiled, target, 1) > 0.5


def test_20_px_object_in_a_12_mp_image_is_learned_and_found(run_predict, capsys):
    image, target = make_small_object((4000, 3000), 2345, 1234, color=1)
    write_files(
        {"images/a.jpg": image, "masks/a.png": Image.fromarray(target), "classes.txt": "ground\nspeck"}, "examples"
    )
    image, target = make_small_object((900, 700), 333, 555, color=1)
    out = run_predict(f"{write_files({'b.jpg': image})} --support examples")
    assert "small objects in tiles" in capsys.readouterr().out
    assert compute_iou(read_mask(out / "masks/b.png") == read_class_names(out).index("speck"), target, 1) > 1 / 3


@linux
@pytest.mark.parametrize("size", [(4000, 3000), (20_000, 500)])
def test_150_classes_on_a_huge_image_take_under_2_gb(tiny_models, size):
    Segmenter("dinov2", "linear", [*map(str, range(150))]).save("model.pt")
    write_files({"a.jpg": IMAGE.resize(size)})
    flags = ["set", "--ckpt", "model.pt", "--out", "out", "--device", "cpu"]
    assert measure_peak_memory(lambda: script.main(flags), torch.device("cpu")) < 2
    assert Image.open("out/masks/a.png").size == size


def test_images_in_memory_are_bounded(run_predict, monkeypatch):
    monkeypatch.setattr("models.segmenter.batching.CPU_WINDOW_LENGTH", 3)
    alive, counts, read_image = weakref.WeakValueDictionary(), [], pipeline.read_image

    def tracked(path, *others):
        alive[path] = image = read_image(path, *others)
        counts.append(len(alive))
        return image

    monkeypatch.setattr(pipeline, "read_image", tracked)
    run_predict(f"{write_files({f'{i}.png': IMAGE for i in range(100)})} --workers 0")
    assert len(counts) == 100 and max(counts) < 20


@pytest.mark.parametrize("start_method", ["fork", "spawn"] if sys.platform == "linux" else ["spawn"])
def test_worker_processes_write_the_same_files_and_errors(run_predict, custom_dataset, monkeypatch, start_method):
    monkeypatch.setattr(pipeline, "MIN_IMAGES_PER_WORKER", 1)
    monkeypatch.setattr(pipeline, "RENDERERS_PER_READER", 1)
    (custom_dataset / "train/images/3.png").write_bytes(b"not an image")
    flags = f"{custom_dataset}/train/images --support {custom_dataset}/val --tile 64"
    for worker_count in (0, 2 if start_method == "fork" else 1):
        with pytest.raises(OSError, match=r"(?s)1 of 10 images.*3\.png cannot be read"):
            run_predict(f"{flags} --workers {worker_count} --out out{worker_count}")
        monkeypatch.setattr(pipeline, "DataLoader", partial(pipeline.DataLoader, multiprocessing_context=start_method))
    expected, actual = Path("out0"), Path(f"out{worker_count}")
    assert len(read_mask_files(actual)) == 9 and read_mask_files(actual) == read_mask_files(expected)
    assert read_area_rows(actual) == read_area_rows(expected)
