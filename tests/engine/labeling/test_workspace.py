import itertools
import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from engine.labeling.classes import UNPAINTED
from engine.labeling.edits import Editor
from engine.labeling.support_import import import_supports
from engine.labeling.workspace import Workspace
from engine.labels.checksums import encode_mask, is_unchanged_mask
from engine.photos.input_files import InputFiles
from engine.photos.supports import read_supports
from models.segmenter.files import InputError, compute_digest
from models.segmenter.images import read_image
from tests.helpers import ROOT, SimulatedCrash, make_synthetic_sample, raise_on_call

CLASSES = ["background", "object"]
NEW_ID = 1000
EDIT_IDS = map(str, itertools.count())


@pytest.fixture(autouse=True)
def photos(isolate_test):
    Path("photos").mkdir()
    for number in range(3):
        make_synthetic_sample(number, np.random.default_rng(number))[0].save(f"photos/{number}.png")


def open_workspace(directory="photos"):
    workspace = Workspace("labels", InputFiles([directory]))
    workspace.editor = Editor(workspace)
    return closing(workspace)


def send_edit(workspace, kind, index=None, **fields):
    if index is not None:
        entry = workspace.catalog.entries[index]
        fields = {"image": entry.name, "digest": workspace.catalog.get_digest(entry)} | fields
    workspace.editor.apply_edit({"id": next(EDIT_IDS), "type": kind} | fields)


def read_labels(workspace, index):
    return workspace.read_labels(workspace.catalog.entries[index])


def paint_row(workspace, index, class_id, row=0, step="step", **fields):
    width = read_labels(workspace, index).shape[1]
    send_edit(workspace, "paint", index, step=step, spans=[row * width, width, class_id], **fields)
    return read_labels(workspace, index)


def import_directory(workspace, directory="given"):
    supports = read_supports([Path(directory)], None, None)
    import_supports(workspace, supports.classes, list(supports.statistics.class_pixel_counts))


def as_support():
    """What predict.py reads: the classes, and each image's pixels and labels."""
    supports = read_supports([Path("labels")], None, None)
    return supports.classes, [
        (np.array(x.load_image()), x.load_labels()) for x in supports.statistics.class_pixel_counts
    ]


def test_workspace_is_a_labeled_directory_and_reopens_after_images_move():
    with open_workspace() as workspace:
        mask = paint_row(workspace, 1, 1)
    classes, [(image, labels)] = as_support()
    assert classes == CLASSES
    assert np.array_equal(image, Image.open("photos/1.png"))
    assert np.array_equal(labels, mask)

    Path("photos/1.png").rename("photos/renamed.png")
    make_synthetic_sample(4, np.random.default_rng(0))[0].save("photos/1.png")  # another image has taken its name
    with open_workspace() as workspace:
        assert [entry.name for entry in workspace.catalog.entries] == ["1", "0", "1-2", "2"]
        assert np.array_equal(workspace.read_labels(workspace.catalog.entries[0]), mask)
        assert workspace.list_painted() == workspace.catalog.entries[:1]


def test_rotated_16_bit_and_multipage_images_are_copied_losslessly():
    rng = np.random.default_rng(0)
    Path("odd").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    make_synthetic_sample(0, rng)[0].save("odd/turned.jpg", exif=exif)
    Image.fromarray(rng.integers(100, 4000, (30, 40), np.uint16)).save("odd/deep.png")
    tifffile.imwrite("odd/stack.tif", rng.integers(100, 4000, (2, 30, 40), np.uint16), photometric="minisblack")
    tifffile.imwrite("odd/film.tif", rng.integers(0, 255, (2, 30, 40, 3), np.uint8), photometric="rgb")
    with open_workspace("odd") as workspace:
        shown = [read_image(*entry.source).tobytes() for entry in workspace.catalog.entries]
        assert paint_row(workspace, 5, 1).shape == (112, 84)
        for number in range(6):
            paint_row(workspace, number, 1)
    assert sorted(image.tobytes() for image, _ in as_support()[1]) == sorted(shown)
    with open_workspace("odd") as workspace:
        assert len(workspace.catalog.entries) == len(workspace.list_painted()) == 6


def test_fully_erased_image_is_removed_from_workspace():
    with open_workspace() as workspace:
        paint_row(workspace, 0, 1)
        paint_row(workspace, 0, 255)
        assert workspace.list_painted() == []
    assert list(Path("labels").glob("[im]*/*")) == []


def test_undo_and_redo_equal_a_replay_without_those_steps():
    rng = np.random.default_rng(0)
    scribbles = [(int(rng.integers(20)), int(rng.integers(1, 20)), int(rng.choice([0, 1, 255]))) for _ in range(8)]
    with open_workspace() as workspace:
        for step, scribble in enumerate(scribbles):
            send_edit(workspace, "paint", 0, step=str(step), spans=list(scribble))
        undone = set()
        for step in rng.integers(len(scribbles), size=20).tolist():
            send_edit(workspace, "redo" if step in undone else "undo", 0, step=str(step))
            undone ^= {step}
            expected = np.full(40, 255)
            for start, length, label in (scribble for i, scribble in enumerate(scribbles) if i not in undone):
                expected[start : start + length] = label
            assert read_labels(workspace, 0)[0, :40].tolist() == expected.tolist()


def test_retried_edit_is_applied_once():
    with open_workspace() as workspace:
        paint_row(workspace, 0, 1, id="retried")
        paint_row(workspace, 0, 0)
        assert paint_row(workspace, 0, 1, id="retried")[0, 0] == 0


def test_accepted_prediction_fills_only_unpainted_pixels():
    with open_workspace() as workspace:
        send_edit(workspace, "paint", 0, step="other tab", spans=[1, 1, 0])
        assert paint_row(workspace, 0, 1, only_unpainted=True)[0, :3].tolist() == [1, 0, 1]


def test_another_programs_change_is_kept_and_makes_earlier_steps_final():
    with open_workspace() as workspace:
        labels = paint_row(workspace, 0, 1, step="first").copy()
        labels[5] = 0
        Path("labels/masks/0.png").write_bytes(encode_mask(labels, is_prediction=False))
        paint_row(workspace, 0, 1, row=1, step="second")
        send_edit(workspace, "undo", 0, step="second")
        with pytest.raises(InputError, match="another program"):
            send_edit(workspace, "undo", 0, step="first")
        assert np.array_equal(read_labels(workspace, 0), labels)


def test_scribbles_are_refused_for_an_image_that_was_replaced_while_it_was_shown():
    with open_workspace() as workspace:
        digest = workspace.catalog.get_digest(workspace.catalog.entries[0])
        shutil.copy("photos/2.png", "photos/0.png")
        with pytest.raises(InputError, match="deleted or replaced"):
            paint_row(workspace, 0, 1, digest=digest)
        assert workspace.list_painted() == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (" ", "needs a name"),
        ("Object", "already a class named"),
        ("Background", "reserved"),
        ("__ignore__", "reserved"),
        ("x" * 101, "at most 100"),
        ("two\nlines", "control character"),
    ],
)
def test_class_name_that_cannot_round_trip_is_refused(name, message):
    with open_workspace() as workspace:
        send_edit(workspace, "add_class", class_id=NEW_ID, name="new")
        with pytest.raises(InputError, match=message):
            send_edit(workspace, "rename_class", class_id=NEW_ID, name=name)


@pytest.mark.parametrize("name", ["<b>é & 猫</b>", "a, b", "# 1", "2", "3 figs", "fig: dry"])
def test_class_names_round_trip(name):
    with open_workspace() as workspace:
        send_edit(workspace, "rename_class", class_id=1, name=name)
        paint_row(workspace, 0, 1)
    with open_workspace() as workspace:
        assert workspace.table.names == as_support()[0] == ["background", name]


def test_removed_class_is_restored_after_a_restart_with_its_late_scribbles():
    with open_workspace() as workspace:
        send_edit(workspace, "add_class", class_id=NEW_ID, name="b")
        for row, class_id in enumerate([1, NEW_ID, 1]):
            paint_row(workspace, 0, class_id, row)
        send_edit(workspace, "remove_class", class_id=1)
        paint_row(workspace, 0, 0, row=2)
        assert paint_row(workspace, 0, 1, row=3)[:4, 0].tolist() == [255, 1, 0, 255]
        send_edit(workspace, "add_class", class_id=NEW_ID + 1, name="object")
    assert as_support()[0] == ["background", "b", "object"]
    with open_workspace() as workspace:
        send_edit(workspace, "restore_class", class_id=1)
    classes, [(_, labels)] = as_support()
    assert classes == ["background", "object 2", "b", "object"]
    assert labels[:5, 0].tolist() == [1, 2, 0, 1, 255]
    assert list(Path("labels/.removed").iterdir()) == []


def test_last_class_is_restored_too():
    with open_workspace() as workspace:
        send_edit(workspace, "add_class", class_id=NEW_ID, name="b")
        paint_row(workspace, 0, NEW_ID)
        send_edit(workspace, "remove_class", class_id=NEW_ID)
        send_edit(workspace, "restore_class", class_id=NEW_ID)
        assert read_labels(workspace, 0)[0, 0] == 2


@pytest.mark.parametrize("call", range(1, 9))
def test_crash_keeps_every_scribble_in_its_class(call, monkeypatch):
    """Removing a class rewrites two masks, the list and the ids: four drafts, and four moves."""
    with open_workspace() as workspace:
        send_edit(workspace, "add_class", class_id=NEW_ID, name="b")
        paint_row(workspace, 0, NEW_ID)
        paint_row(workspace, 1, NEW_ID)
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            raise_on_call(patch, os, "replace", call)
            send_edit(workspace, "remove_class", class_id=1)
    with open_workspace() as workspace:
        assert [workspace.table.names[read_labels(workspace, index)[0, 0]] for index in (0, 1)] == ["b", "b"]
        assert workspace.table.ids[-1] == NEW_ID


def test_change_deletes_the_model_unless_it_is_the_users():
    with open_workspace() as workspace:
        workspace.output_directory.write("model.pt", b"fitted")
        paint_row(workspace, 0, 1)
        assert not Path("labels/model.pt").exists()
        Path("labels/model.pt").write_bytes(b"mine")
        paint_row(workspace, 0, 0)
        assert Path("labels/model.pt").read_bytes() == b"mine"


def test_directory_without_class_ids_opens_and_so_does_an_edited_class_list():
    with open_workspace() as workspace:
        labels = paint_row(workspace, 0, 1)
    Path("labels/.painted").write_bytes(b"")  # as 0.7 left it
    with open_workspace() as workspace:
        assert np.array_equal(read_labels(workspace, 0), labels)
        send_edit(workspace, "add_class", class_id=NEW_ID, name="b")
    Path("labels/classes.txt").write_text("background\nfig\ndate\nnut\n")
    with open_workspace() as workspace:
        assert dict(zip(workspace.table.names, workspace.table.ids)) == {
            "background": 0,
            "fig": 1,
            "date": NEW_ID,
            "nut": 2,
        }


def test_empty_class_list_is_refused():
    with open_workspace() as workspace:
        paint_row(workspace, 0, 1)
    Path("labels/classes.txt").write_text("")
    with pytest.raises(InputError, match="must name the background and a class"):
        open_workspace()


def test_foreign_directory_and_second_server_are_refused():
    with open_workspace(), pytest.raises((InputError, OSError), match="nother"):
        open_workspace()
    Path("labels/.painted").unlink()
    Path("labels/classes.txt").write_text("mine")
    with pytest.raises((InputError, OSError), match="--support"):
        open_workspace()
    assert Path("labels/classes.txt").read_text() == "mine"


def test_supports_are_copied_once_and_left_as_they_are(capsys):
    shutil.copytree(ROOT / "examples/labelled", "given")
    before = compute_digest(*sorted(Path("given").iterdir()))
    samples = list(read_supports([Path("given")], None, None).statistics.class_pixel_counts)
    with open_workspace("given") as workspace:
        import_directory(workspace)
        assert np.array_equal(read_labels(workspace, 2), samples[2].load_labels())
        corrected = paint_row(workspace, 0, workspace.table.ids[3])
        send_edit(workspace, "rename_class", class_id=workspace.table.ids[1], name="dates")
    with open_workspace("given") as workspace:
        import_directory(workspace)
        assert workspace.version == 0
        assert workspace.table.names == ["background", "dates", "fig", "hazelnut"]
        assert len(workspace.catalog.entries) == 3
        assert np.array_equal(read_labels(workspace, 0), corrected)
    assert compute_digest(*sorted(Path("given").iterdir())) == before
    assert "conflicts" not in capsys.readouterr().out


def write_support(rows, is_prediction=False):
    for name in ("images", "masks"):
        Path("given", name).mkdir(parents=True, exist_ok=True)
    shutil.copy("photos/0.png", "given/images/0.png")
    Path("given/classes.txt").write_text("background\na\nb\n")
    labels = np.zeros((84, 112), np.uint8)
    labels[: len(rows)] = np.array(rows)[:, None]
    Path("given/masks/0.png").write_bytes(encode_mask(labels, is_prediction))


def test_correction_in_support_is_merged_and_a_conflict_is_reported(capsys):
    write_support([1, 1, 1, 2])
    with open_workspace("given/images") as workspace:
        import_directory(workspace)
        paint_row(workspace, 0, 0, row=1)
        paint_row(workspace, 0, UNPAINTED, row=2)
    write_support([2, 2, 1, 2])
    for _ in range(2):
        with open_workspace("given/images") as workspace:
            import_directory(workspace)
            assert read_labels(workspace, 0)[:4, 0].tolist() == [2, 0, 255, 2]
        assert "0.png in 112 pixels" in capsys.readouterr().out
    Path("labels/masks/0.png").unlink()
    with open_workspace("given/images") as workspace:
        import_directory(workspace)
        assert read_labels(workspace, 0)[:4, 0].tolist() == [2, 2, 1, 2]
        assert len(workspace.catalog.entries) == 1


def test_imported_prediction_stays_unreviewed_when_classes_are_renumbered():
    write_support([1, 2], is_prediction=True)
    with open_workspace("given/images") as workspace:
        import_directory(workspace)
        send_edit(workspace, "remove_class", class_id=workspace.table.ids[1])
    assert is_unchanged_mask(Path("labels/masks/0.png"))
