import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from engine.photos import pipeline
from engine.photos.journal import Journal
from tests.helpers import (
    SimulatedCrash,
    make_synthetic_sample,
    raise_on_call,
    read_area_rows,
    read_mask_files,
    write_files,
)

IMAGE = make_synthetic_sample(0, np.random.default_rng(1))[0]


@pytest.mark.parametrize("call", [1, 2, 3, 4, 7, 13, 14])
def test_crash_at_any_write_resumes_to_the_same_outputs(run_predict, custom_dataset, monkeypatch, call):
    flags = f"{custom_dataset}/val/images --support {custom_dataset}/train --workers 0"
    whole = run_predict(f"{flags} --out whole")
    raise_on_call(monkeypatch, os, "replace", call)
    written = raise_on_call(monkeypatch, pipeline, "read_image", None)
    with pytest.raises(SimulatedCrash):
        run_predict(flags)
    resumed = run_predict(flags)
    assert (read_mask_files(resumed), read_area_rows(resumed)) == (read_mask_files(whole), read_area_rows(whole))
    assert len(written) <= 10 - max(0, call - 3) // 2 and len(list(Path("runs").glob("predict*"))) == 1


def test_only_new_changed_or_missing_outputs_are_recomputed(run_predict, monkeypatch):
    write_files({f"{name}.png": IMAGE for name in "abcd"})
    out, written = run_predict("set --out out"), raise_on_call(monkeypatch, pipeline, "read_image", None)
    write_files({"a.png": IMAGE.resize((50, 50)), "e.png": IMAGE, "c.jpg": IMAGE})
    (out / "masks/b.png").rename(out / f"masks/.{'0' * 32}.partial")
    run_predict("set --out out")
    assert sorted(path.stem for path, *_ in written) == ["a", "b", "c", "e"]
    write_files({"c.png": IMAGE.rotate(180)}, "other")
    run_predict("other --out out")
    assert len(os.listdir(out / "masks")) == 7 and Image.open(out / "masks/a.png").size == (50, 50)


def test_moved_input_directory_is_not_predicted_again(run_predict, monkeypatch):
    out, written = (
        run_predict(f"{write_files({'a.png': IMAGE})} --out out"),
        raise_on_call(monkeypatch, pipeline, "read_image", None),
    )
    run_predict(f"{Path('set').rename('moved')} --out out")
    assert not written and list(read_mask_files(out)) == ["a.png"]


def test_output_directory_of_another_model_is_refused(run_predict, custom_dataset, run_train_base):
    flags = f"{custom_dataset}/val/images --support {custom_dataset}/train"
    before = read_mask_files(run_predict(f"{flags} --out out"))
    run_train_base("--out other")
    for change in ("--ckpt other/best.pt", "--only-new", "--tile 64", "--size 70", f"--support {custom_dataset}/val"):
        with pytest.raises(FileExistsError, match="another model"):
            run_predict(f"{flags} --out out {change}")
    assert read_mask_files(run_predict(f"{custom_dataset}/val/images --ckpt out/model.pt --out out")) == before
    assert run_predict(flags) != run_predict(f"{custom_dataset}/val/images")
    held = Journal(Path("out"))
    with pytest.raises(OSError, match="another job"):
        run_predict(f"{flags} --out out")
    held.close()


def test_inputs_are_never_overwritten_and_outputs_never_become_inputs(run_predict, custom_dataset):
    target = (custom_dataset / "train/masks/0.png").read_bytes()
    with pytest.raises(FileExistsError, match="already has masks"):
        run_predict(f"{custom_dataset}/train/images --out {custom_dataset}/train")
    assert (custom_dataset / "train/masks/0.png").read_bytes() == target
    write_files({"a.png": IMAGE})
    for out in ("set", "set", "set/out", "set/out"):
        assert list(read_mask_files(run_predict(f"set --out {out}"))) == ["a.png"]
    with pytest.raises(ValueError, match="could be overwritten"):
        run_predict("set/masks --out set")
    assert np.array_equal(Image.open("set/a.png"), IMAGE)


@pytest.mark.parametrize(
    "name", ["masks/a.png", "overlays/a.jpg", "areas.csv", "classes.txt", "contact_sheet.jpg", "masks/b.png"]
)
def test_file_that_the_user_made_or_corrected_is_kept(run_predict, capsys, name):
    out = run_predict(f"{write_files({'a.png': IMAGE})} --out out")
    (out / name).write_text("mine")
    write_files({"a.png": IMAGE.rotate(180), "b.png": IMAGE})
    for _ in range(2):
        run_predict("set --out out")
        assert (out / name).read_text() == "mine" and f"changed in {out}: {name}." in capsys.readouterr().out
    (out / name).unlink()
    assert (run_predict("set --out out") / name).read_bytes() == (run_predict("set --out fresh") / name).read_bytes()


def test_copied_project_reuses_results_and_drops_deleted_image(run_predict, monkeypatch):
    run_predict(f"{write_files({'a.png': IMAGE, 'b.png': IMAGE}, 'first/photos')} --out first/out")
    shutil.copytree("first", "second", copy_function=shutil.copy)
    Path("second/photos/b.png").unlink()
    read = raise_on_call(monkeypatch, pipeline, "read_image", None)
    out = run_predict("second/photos --out second/out")
    assert not read and read_area_rows(out) == [
        row for row in read_area_rows(Path("first/out")) if row["photo"] == "a.png"
    ]
    assert (
        read_area_rows(run_predict("first/photos --out second/out")) == read_area_rows(Path("first/out")) and not read
    )


def test_out_inside_the_supports_and_a_replaced_model_are_refused(run_predict, custom_dataset, base_checkpoint):
    flags = f"{custom_dataset}/val --support {custom_dataset}/train"
    with pytest.raises(ValueError, match="inside the supports"):
        run_predict(f"{flags} --out {custom_dataset}/train/images/out")
    shutil.copy(base_checkpoint, run_predict(f"{flags} --out out") / "model.pt")
    with pytest.raises(ValueError, match="is not the model that made"):
        run_predict(f"{flags} --out out")


def test_write_error_fails_only_its_image(run_predict):
    out = run_predict(f"{write_files({'a.png': IMAGE})} --out out")
    write_files({"b.png": IMAGE, "c.png": IMAGE, "x" * 251 + ".gif": IMAGE, "x" * 251 + ".bmp": IMAGE})
    (out / "masks/b.png").mkdir()
    with pytest.raises(OSError, match=r"(?s)3 of 5 images.*cannot write .*masks/b.png"):
        run_predict("set --out out")
    assert {row["photo"] for row in read_area_rows(out)} == {"a.png", "c.png"}
