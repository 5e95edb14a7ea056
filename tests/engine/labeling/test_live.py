from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from engine.labeling.live import LiveModel
from engine.labeling.workspace import Workspace
from engine.photos.input_files import InputFiles
from models import Segmenter, pixel_head
from models.segmenter.files import WriteError
from tests.helpers import compute_iou, make_synthetic_sample

SCENES = [make_synthetic_sample(color, np.random.default_rng(color)) for color in (0, 10, 20)]


@pytest.fixture
def live(model):
    Path("photos").mkdir()
    for index, (image, _) in enumerate(SCENES):
        image.save(f"photos/{index}.png")
    with closing(Workspace("labels", InputFiles(["photos"]))) as workspace:
        live = LiveModel(model, workspace)
        paint_scribbles(live, 0)
        run_until_idle(live)
        yield live


def paint_scribbles(live, index):
    class_ids = np.full(SCENES[index][1].shape, 255, np.uint16)
    class_ids[::8] = SCENES[index][1][::8] == 1
    live.workspace.write_class_ids(live.workspace.catalog.entries[index], class_ids)


def run_until_idle(live):
    while live.run_next_task():
        pass


def test_scribble_gets_a_warm_start_and_the_saved_model_is_fitted_from_scratch(live, base_checkpoint, monkeypatch):
    paint_scribbles(live, 1)
    assert not Path("labels/model.pt").exists()
    live.run_next_task()
    assert live.predictions[0].version == live.workspace.version and not live.is_final
    assert compute_iou(live.model.predict(SCENES[2][0]), SCENES[2][1], 1) > 0.8
    assert not Path("labels/model.pt").exists()

    # The fit from scratch gives way to another image, and the warm model predicts that.
    loss = pixel_head.compute_loss
    with monkeypatch.context() as patch:
        patch.setattr(pixel_head, "compute_loss", lambda *x: live.set_prediction_queue([2]) or loss(*x))
        live.run_next_task()
    live.run_next_task()
    assert not live.is_final and live.predictions[2].fit_index == live.fit_index
    assert live.predictions[2].thumbnail_labels.any() and torch.is_grad_enabled()

    run_until_idle(live)
    expected = Segmenter.load(base_checkpoint, None, "cpu", "fp32")
    expected.drop_base_classes()
    masks = [live.workspace.read_labels(entry) for entry in live.workspace.list_painted()]
    expected.add_classes([image for image, _ in SCENES[:2]], masks, ["object"], forecast=False)
    actual = Segmenter.load("labels/model.pt", None, "cpu", "fp32")
    torch.testing.assert_close(actual.added.state_dict(), expected.added.state_dict(), rtol=0, atol=0)


def test_model_that_cannot_be_written_is_reported_and_is_not_replaced_by_an_outdated_one(live, monkeypatch):
    def fail_to_write(name, _):
        raise WriteError(Path(name), OSError(28, "No space left on device"))

    with monkeypatch.context() as patch:
        patch.setattr(live.workspace.output_directory, "write", fail_to_write)
        live.workspace.write_classes(live.workspace.table.rename_class(1, "fig"))
        run_until_idle(live)
    assert "No space left" in live.error
    with pytest.raises(FileNotFoundError, match="fitted to every scribble"):
        Segmenter.load("labels/model.pt")
    live.save_final_model()
    assert Segmenter.load("labels/model.pt", None, "cpu", "fp32").classes == ["background", "fig"]
