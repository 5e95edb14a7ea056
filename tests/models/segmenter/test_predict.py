import numpy as np
import pytest
from PIL import Image

from bench.operators import count_operators
from models import Segmenter
from models.segmenter import batching, inference, network, stitching
from tests import fake_cuda
from tests.helpers import make_synthetic_sample, make_synthetic_supports


@pytest.mark.parametrize("tile", [None, 64])
def test_predict_many_gives_each_image_its_own_mask_in_order(model, monkeypatch, tile):
    monkeypatch.setattr(batching, "CPU_WINDOW_LENGTH", 7)
    model.add_classes(*make_synthetic_supports(range(5), [1, 2]), ["one", "two"])
    sizes = [(112, 84), (111, 85), (84, 112), (300, 225), (900, 60)]
    images = [make_synthetic_sample(i, np.random.default_rng(i), sizes[i % 5])[0] for i in range(17)]
    images[3].save("a.png")
    actual = list(model.predict_many(iter([*images[:3], "a.png", *map(np.array, images[4:])]), tile))
    assert len(actual) == 17 and list(model.predict_many([])) == []
    for mask, image in zip(actual, images):
        assert np.mean(np.equal(mask, model.predict(image, tile))) > 0.999


def test_results_are_yielded_while_next_gpu_batch_runs(base_checkpoint, monkeypatch):
    images = [make_synthetic_sample(i, np.random.default_rng(i), (112, 84))[0] for i in range(6)]
    expected = list(Segmenter.load(base_checkpoint, None, "cpu", "fp32").predict_many(images))
    events = []
    score_batch, add_labels = inference.score_batch, stitching.Stitcher.add_labels
    monkeypatch.setattr(inference, "score_batch", lambda *args: events.append("launch") or score_batch(*args))
    monkeypatch.setattr(stitching.Stitcher, "add_labels", lambda *args: events.append("wait") or add_labels(*args))
    with fake_cuda.install(monkeypatch, free_memory=0):
        model = Segmenter.load(base_checkpoint, None, "cuda", "fp32")
        width, height = model.get_resizer().compute_size(*images[0].size)
        monkeypatch.setattr(network, "GPU_BATCH_PIXELS", 2 * width * height)
        for mask, same in zip(model.predict_many(images), expected, strict=True):
            events.append("mask")
            assert np.mean(np.equal(mask, same)) > 0.999
    assert events == ["launch", "wait", "wait", *["launch", "mask", "mask", "wait", "wait"] * 2, "mask", "mask"]


def test_large_images_end_a_window_early():
    small, large = Image.new("1", (500, 375)), Image.new("1", (4000, 3000))
    for images, expected in (([small] * 600, [512, 88]), ([large] * 5, [2, 2, 1])):
        remaining = enumerate(images)
        assert [len(list(batching.take_window(remaining, 512))) for _ in expected] == expected


def test_full_batch_is_yielded_before_later_images_are_read(model, monkeypatch):
    monkeypatch.setattr(batching, "get_max_batch_size", lambda *_: 2)
    images = enumerate(Image.new("RGB", size) for size in [(40, 30), (30, 40), (40, 30), (40, 30)])
    batch = next(model.build_batcher().iterate_batches(images))
    assert [crop.image_index for crop in batch.crops] == [0, 2]
    assert [index for index, _ in images] == [3]


def test_operators_do_not_grow_with_the_batch(model, monkeypatch):
    model.add_classes(*make_synthetic_supports(range(5), [1, 2]), ["one", "two"])
    model.save("added.pt")
    [image], _ = make_synthetic_supports([0], [])
    with fake_cuda.install(monkeypatch, free_memory=0):  # a CPU takes a pixel head's images one by one
        model = Segmenter.load("added.pt", None, "cuda", "fp32")
        model.predict(image)
        two, eight = (count_operators(lambda n=n: list(model.predict_many([image] * n))) for n in (2, 8))
    assert 100 < two == eight


def test_predict_many_accepts_infinite_stream_with_reused_frame(model):
    images, _ = make_synthetic_supports([0, 3], [])

    def video(frame):
        while True:
            for image in images:
                frame.paste(image)
                yield frame

    actual = model.predict_many(video(images[0].copy()))
    for image in images:
        assert np.mean(np.equal(next(actual), model.predict(image))) > 0.999


@pytest.mark.parametrize(("invalid_input", "error"), [("nowhere.png", FileNotFoundError), (np.zeros(3), ValueError)])
def test_masks_before_a_bad_image_are_yielded(model, invalid_input, error):
    images, _ = make_synthetic_supports(range(5), [])
    masks = model.predict_many([*images, invalid_input, images[0]])
    assert [next(masks).size for _ in images] == [image.size for image in images]
    with pytest.raises(error):
        next(masks)
