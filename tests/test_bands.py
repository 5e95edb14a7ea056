"""Images of more than three bands, through every interface."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import timm.models
import torch
from PIL import Image
from scipy import ndimage

import export
import gfss
import predict as predict_script
import score
from engine.files import read_json
from engine.train import state
from models import Segmenter, resnet, swin, vit
from models.pixel_head import measure_bands, normalize_bands
from models.segmenter.bands import MAX_BAND_COUNT, count_bands, resize_bands
from models.segmenter.files import InputError
from models.segmenter.images import read_image
from tests.helpers import TINY, TINY_SWIN, SimulatedCrash, compute_iou, have_equal_weights, raise_on_call

HEIGHT, WIDTH = 84, 112


def make_sample(seed, shape="region", band_count=6):
    """Smooth noise, in which the class shows only in the fifth band. The fourth is an elevation in meters."""
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.normal(size=(HEIGHT, WIDTH, band_count)), (1.5, 1.5, 0)) * 5
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    top, left = rng.integers(5, 40, 2)
    if shape == "region":
        mask[top : top + 35, left : left + 45] = 1
    else:
        mask[top : top + 3] = mask[:, left : left + 3] = 1
    values = 0.2 + 0.01 * noise
    values[..., 3] = rng.uniform(200, 900) + 20 * noise[..., 3]
    values[..., 4] += 0.08 * mask
    return values.astype(np.float32), mask


def make_scribbles(mask):
    """Every eighth row and column, away from the class's edge."""
    is_inner = ndimage.binary_erosion(mask == 1) | ndimage.binary_erosion(mask == 0, iterations=4)
    rows, columns = np.indices(mask.shape)
    return np.where(is_inner & ((rows % 8 == 0) | (columns % 16 == 0)), mask, 255).astype(np.uint8)


def write_tiff(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig", **options)


def write_labeled(directory, seeds):
    Path(directory, "masks").mkdir(parents=True)
    Path(directory, "classes.txt").write_text("background\nstain\n")
    for seed in seeds:
        values, mask = make_sample(seed)
        write_tiff(f"{directory}/images/{seed}.tif", values)
        Image.fromarray(mask).save(f"{directory}/masks/{seed}.png")


def fit_classes(model, shape="region", annotate=lambda mask: mask, **options):
    images, masks = zip(*(make_sample(seed, shape) for seed in range(5)))
    model.drop_base_classes()
    model.add_classes(images, list(map(annotate, masks)), ["stain"], forecast=False, **options)


@pytest.mark.parametrize("annotate", [lambda mask: mask, make_scribbles], ids=["dense", "scribbles"])
@pytest.mark.parametrize("shape", ["region", "thin"])
def test_class_in_the_fifth_band_of_six_is_learned(model, shape, annotate):
    fit_classes(model, shape, annotate)
    queries = [make_sample(seed, shape) for seed in range(10, 26)]
    min_iou = 0.7 if shape == "thin" and annotate is make_scribbles else 0.75  # they mark 1 px of a line's 3
    assert np.mean([compute_iou(model.predict(values), mask, 1) for values, mask in queries]) > min_iou
    values, mask = queries[0]
    values[..., 4] -= 0.08 * mask
    assert np.mean(model.predict(values)) < 0.02


def test_tiles_are_cut_from_every_band(model):
    fit_classes(model, tile=56)
    values, mask = make_sample(10)
    assert compute_iou(model.predict(values), mask, 1) > 0.75


def test_band_statistics_ignore_no_data_and_outliers():
    nan = torch.nan
    values = torch.tensor([[1, 2, 3, 4, -9999, nan], [5, 5, 5, 5, 10, nan], [7] * 6, [nan] * 6])
    centers, scales = measure_bands(values)
    assert centers.tolist() == [2, 5, 7, 0] and scales.tolist() == [2, 1, 1, 1]
    assert normalize_bands(values[:, None], centers, scales)[0, 0, [1, 3, 5]].tolist() == pytest.approx(
        [0, 0.8813736, 0]
    )


def test_alpha_is_no_band_and_the_count_has_a_limit():
    values = np.ones((8, 9, 5), np.uint8)
    tifffile.imwrite("rgba.tif", values[..., :4], photometric="rgb", extrasamples=["unassalpha"])
    tifffile.imwrite("nir_alpha.tif", values, photometric="rgb", extrasamples=["unspecified", "unassalpha"])
    write_tiff("limit.tif", np.ones((8, 9, MAX_BAND_COUNT), np.uint16))
    write_tiff("past.tif", np.ones((8, 9, MAX_BAND_COUNT + 1), np.uint16))
    counts = [count_bands(read_image(Path(f"{name}.tif"))) for name in ("rgba", "nir_alpha", "limit", "past")]
    assert counts == [None, 4, MAX_BAND_COUNT, None]


def test_bands_are_rotated_with_the_image_and_no_data_is_nan():
    values = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    write_tiff("rotated.tif", values, extratags=[("Orientation", "H", 1, 6), (42113, "s", 0, "3")])
    expected = np.rot90(np.where(values[..., 3] == 3, np.nan, values[..., 3]), -1)
    bands = resize_bands(read_image(Path("rotated.tif")), (2, 3), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(bands[3], expected)


def test_scripts_take_every_band_and_refuse_another_count_by_name(base_checkpoint):
    write_labeled("supports", range(5))
    write_labeled("checked", [0, 10, 11])
    flags = "--device cpu --precision fp32"
    predict_script.main(
        f"checked/images --support supports --only-new --ckpt {base_checkpoint} --out out {flags}".split()
    )
    values, mask = make_sample(10)
    assert compute_iou(Image.open("out/masks/10.png"), mask, 1) > 0.75
    model = Segmenter.load("out/model.pt", None, "cpu", "fp32")
    assert model.band_count == 6 and np.array_equal(model.predict(values), Image.open("out/masks/10.png"))

    Path("checked/checked.txt").write_text("10.tif\n11.tif\n")  # a prediction may equal its labels in every pixel
    score.main(f"checked --ckpt out/model.pt --out scores {flags}".split())
    results = read_json(Path("scores/results.json"))
    assert results["photos"] == 2 and results["miou"] > 75

    write_tiff("others/four.tif", values[..., :4])
    write_tiff("others/six.tif", values)
    Image.new("RGB", (WIDTH, HEIGHT)).save("others/rgb.png")
    with pytest.raises(OSError, match=r"(?s)four.tif has 4 bands, and the model takes 6.*rgb.png has at most 3"):
        predict_script.main(f"others --ckpt out/model.pt --out other {flags}".split())
    assert [path.name for path in Path("other/masks").iterdir()] == ["six.png"]
    with pytest.raises(InputError, match=r"four.tif has 4 bands"):
        model.predict("others/four.tif")


def test_supports_of_different_band_counts_are_refused(model):
    values, mask = make_sample(0)
    Image.new("RGB", (WIDTH, HEIGHT)).save("rgb.png")
    for images in ([values, "rgb.png"], ["rgb.png", values], [values, values[..., :5]]):
        with pytest.raises(InputError, match="bands, and the other supports have"):
            model.add_classes(images, [mask, mask], ["stain"])
    assert model.band_count is None


def test_exported_model_takes_the_bands(short_graph, model):
    fit_classes(model)
    model.save("model.pt")
    export.main(f"--ckpt model.pt --shape {HEIGHT} {WIDTH} --out model.onnx".split())
    values, _ = make_sample(10)
    values[:9, :9, 4] = np.nan
    write_tiff("query.tif", values)
    inputs = {"image": np.array(read_image(Path("query.tif")))[None], "bands": values[None]}
    [[labels]] = onnxruntime.InferenceSession("model.onnx").run(["labels"], inputs)
    assert labels.any() and np.mean(labels == np.array(model.predict("query.tif"))) > 0.995


@pytest.mark.parametrize("in_channels", [1, 5])
@pytest.mark.parametrize("name", ["dinov2", "resnet34", "swin-t"])
def test_first_layer_is_adapted_as_timm_does_it(tiny_resnet, name, in_channels):
    build = {"dinov2": vit.vit, "resnet34": resnet.resnet, "swin-t": swin.swin}[name]
    rgb, adapted = build(name), build(name, in_channels=in_channels)
    key = "conv1.weight" if name == "resnet34" else "patch_embed.proj.weight"
    expected = timm.models.adapt_input_conv(in_channels, rgb.state_dict()[key])
    torch.testing.assert_close(adapted.state_dict()[key], expected)
    assert adapted(torch.randn(1, in_channels, 56, 56))[0].shape[1] == adapted.channels[0]
    untrained = [vit.ViT(TINY["dinov2"], 5), resnet.ResNet("resnet34", 5), swin.Swin(TINY_SWIN, in_channels=5)]
    assert all(model(torch.randn(2, 5, 56, 56)) for model in untrained)


@pytest.fixture
def band_dataset():
    write_labeled("bands/train", range(8))
    write_labeled("bands/val", range(10, 13))
    return "--data folder --root bands"


def test_ssformer_learns_from_the_fifth_band_and_resumes(run_ssformer, band_dataset, monkeypatch):
    flags = f"{band_dataset} --steps 40 --lr 3e-3 --eval-every 20"
    results = run_ssformer(f"{flags} --out whole")
    assert results["iou"]["stain"] > 60
    assert run_ssformer("--eval --ckpt whole/best.pt")["iou"] == pytest.approx(results["iou"])
    values, mask = make_sample(20)
    assert compute_iou(Segmenter.load("whole/best.pt", None, "cpu", "fp32").predict(values), mask, 1) > 0.6
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        raise_on_call(patch, state, "save_training_state", 2)
        run_ssformer(f"{flags} --out broken")
    run_ssformer(f"{flags} --out broken --resume")
    assert have_equal_weights("whole/last.pt", "broken/last.pt")


def test_run_that_began_on_three_bands_resumes_on_them(run_ssformer, band_dataset, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr("engine.train.input_bands.measure_dataset_bands", lambda *_: None)
        raise_on_call(patch, state, "save_training_state", 2)
        run_ssformer(f"{band_dataset} --eval-every 2 --out run")
    assert run_ssformer(f"{band_dataset} --eval-every 2 --out run --resume")["log"][-1]["step"] == 4
    assert Segmenter.load("run/last.pt").band_count is None


def test_only_an_encoder_that_trains_takes_every_band(run_train_base, band_dataset):
    Path("bands/train/classes.txt").write_text("background\nstain\nnovel\n")
    Path("bands/val/classes.txt").write_text("background\nstain\nnovel\n")
    for seed in (10, 11):
        Image.fromarray(2 * make_sample(seed)[1]).save(f"bands/val/masks/{seed}.png")
    flags = f"{band_dataset} --novel novel"
    run_train_base(f"{flags} --out frozen")
    assert Segmenter.load("frozen/best.pt").band_count is None
    run_train_base(f"{flags} --encoder-lr 1e-4 --out tuned")
    assert Segmenter.load("tuned/best.pt").encoder.patch_embed["proj"].in_channels == 6
    results = gfss.main(["--runs=1", "--steps=2", "--queries=all", "--device=cpu"])
    assert results["methods"].keys() == {"paper", "match"}
    run_train_base(f"{flags} --init tuned/best.pt --no-matcher --out again")
    assert Segmenter.load("again/best.pt").band_count == 6

    write_tiff("bands/val/images/12.tif", make_sample(12)[0][..., :4])
    with pytest.raises(InputError, match=r"has 6 bands, and these do not: .*12.tif"):
        run_train_base(f"{flags} --encoder-lr 1e-4 --out mixed")
