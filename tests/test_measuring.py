"""predict.py's objects, units, places and probabilities."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.warp
import tifffile
from PIL import Image

import predict as predict_script
import score
from engine.files import read_json
from engine.photos import objects, outputs
from engine.photos.tiffs import read_pixel_size
from models import Segmenter
from models.segmenter.files import InputError
from models.segmenter.images import read_image
from tests.helpers import COLORS, make_synthetic_sample, make_synthetic_supports, read_table, write_geotiff

APART = [(20, 20), (20, 80), (80, 30), (75, 85)]
TOUCHING = [(30, 30), (30, 52), (80, 80)]
NORTH_UP = rasterio.Affine(0.5, 0, 400_000, 0, -0.5, 5_000_000)
TURNED = rasterio.Affine(0.3, 0.4, 400_000, 0.4, -0.3, 5_000_000)


def make_cells(centers):
    rows, columns = np.indices((112, 112))
    distances = np.stack([np.hypot(rows - row, columns - column) for row, column in centers])
    ids = np.where(distances.min(0) <= 13, 1 + distances.argmin(0), 0)
    return COLORS[np.sign(ids)] + np.random.default_rng(0).integers(0, 25, (112, 112, 3), np.uint8), ids


def write_cells(directory, *layouts):
    for part in ("images", "masks"):
        Path(directory, part).mkdir(parents=True)
    Path(directory, "classes.txt").write_text("background\ncell")
    for number, centers in enumerate(layouts):
        image, ids = make_cells(centers)
        Image.fromarray(image).save(f"{directory}/images/{number}.png")
        Image.fromarray(np.uint16(300 * ids)).save(f"{directory}/masks/{number}.png")


def test_every_output_has_the_same_objects(base_checkpoint, capsys):
    write_cells("support", APART, APART[::-1][:3])
    write_cells("query", TOUCHING)
    Image.new("RGB", (112, 112), (40, 40, 40)).save("empty.png")
    command = (
        f"query/images empty.png --ckpt {base_checkpoint} --support support --only-new --device cpu --out out".split()
    )
    predict_script.main(command)
    predict_script.main([*command, "--format=objects,coco,labelme", "--pixel-size=0.5µm"])
    assert "px wide, split at necks" in capsys.readouterr().out

    rows = read_table("out/objects.csv")
    ids = np.array(Image.open("out/objects/query/images/0.png"))
    assert ids.dtype == np.uint16
    assert np.bincount(ids.ravel())[1:].tolist() == [int(row["pixels"]) for row in rows]
    assert np.allclose(sorted((float(row["y"]), float(row["x"])) for row in rows)[2], TOUCHING[2], atol=1.5)
    for row in rows:
        assert float(row["area_um2"]) == int(row["pixels"]) / 4
        assert float(row["length_um"]) == pytest.approx(13.5, rel=0.15)
        assert 0.5 < float(row["confidence"]) <= 1
        assert row["touches_edge"] == "no"
    counts = {row["photo"]: row["objects"] for row in read_table("out/areas.csv") if row["class"] == "cell"}
    assert counts == {"empty.png": "0", "query/images/0.png": "3"}
    assert sum(not annotation["iscrowd"] for annotation in read_json(Path("out/coco.json"))["annotations"]) == 3
    assert len(read_json(Path("out/labelme/query/images/0.json"))["shapes"]) == 3

    results = score.main(["query", "--ckpt", "out/model.pt", "--device", "cpu"])
    assert (results["object_f1"], results["count_error"]) == ({"cell": 100}, {"cell": 0})
    predict_script.main(
        ["query/images", "--ckpt", "out/model.pt", "--object-width", "100", "--device", "cpu", "--out", "wide"]
    )
    assert read_table("wide/areas.csv")[1]["objects"] == "0"


def test_confidence_is_empty_if_objects_were_split_differently(run_predict, monkeypatch):
    write_cells("support", APART, APART[::-1][:3])
    write_cells("query", TOUCHING)
    command = "query/images --support support --only-new --quick --out out"
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "get_rules_by_label", lambda _model: {})  # so touching cells are one object
        run_predict(command)
    assert read_table("out/areas.csv")[1]["objects"] == "2"
    run_predict(f"{command} --format objects")
    assert [row["confidence"] for row in read_table("out/objects.csv")] == [""] * 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, (0.25, "um")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00B5m"}}, (0.25, "um")),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65}}, (0.65, "um")),
        ({"ome": True, "metadata": {"PhysicalSizeX": 8, "PhysicalSizeXUnit": "nm"}}, (8, "nm")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00C5"}}, (0.25, "Å")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u212B"}}, (0.25, "Å")),
        ({"imagej": True, "resolution": (4, 2), "metadata": {"unit": "um"}}, None),
        ({"imagej": True, "resolution": (72, 72)}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
    ],
)
def test_scale_that_a_tiff_states(options, expected):
    tifffile.imwrite("a.tif", np.zeros((8, 8), np.uint8), **options)
    assert read_pixel_size(Path("a.tif")) == expected


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize(
    ("crs", "position", "expected"),
    [
        ("EPSG:25832", (9, 50), (0.5, "m")),
        ("EPSG:27700", (-1, 52), (0.5, "m")),
        ("EPSG:2263", (-74, 40.7), (0.5, "usft")),
        ("EPSG:3035", (25, 65), (0.5, "m")),
        ("EPSG:4326", (9, 50), None),
        # A Mercator map's meter is cos(latitude) of the ground's.
        ("EPSG:3857", (10, 60), (0.25, "m")),
        ("EPSG:3395", (10, 60), (0.25, "m")),
        ("ESRI:54004", (10, -60), (0.25, "m")),
        ("+proj=merc +lon_0=20 +ellps=WGS84 +units=ft", (10, 60), (0.0762, "m")),
    ],
)
def test_scale_of_a_map_is_that_on_the_ground(crs, position, expected, version):
    [x], [y] = rasterio.warp.transform("EPSG:4326", crs, *zip(position))
    write_geotiff("a.tif", np.zeros((8, 8, 3), np.uint8), crs, (0.5, 0, x, 0, -0.5, y), geotiff_version=version)
    assert read_pixel_size(Path("a.tif")) == (expected and (pytest.approx(expected[0], rel=0.005), expected[1]))


def test_map_whose_scale_varies_has_none():
    write_geotiff("a.tif", np.zeros((8, 8, 3), np.uint8), "EPSG:3857", (1e5, 0, 0, 0, -1e5, 8e6))
    assert read_pixel_size(Path("a.tif")) is None


def test_no_data_pixels_are_in_no_class(run_predict, model):
    pixels = np.array(make_synthetic_sample(0, np.random.default_rng(0))[0])
    is_valid = np.add(*np.mgrid[:84, :112]) < 130
    write_geotiff("a.tif", pixels * is_valid[..., None], nodata=0)
    write_geotiff("empty.tif", 0 * pixels, nodata=0)
    run_predict("a.tif empty.tif --format objects,coco,labelme,probabilities --out out")
    assert sum(int(row["pixels"]) for row in read_table("out/areas.csv")) == is_valid.sum()
    for mask in (Image.open("out/masks/a.png"), model.predict("a.tif")):
        assert np.array_equal(np.array(mask) != 255, is_valid)
    for name in ("masks", "probabilities"):
        with rasterio.open(f"out/{name}/a.tif") as raster:
            assert np.array_equal(raster.dataset_mask() > 0, is_valid)


@pytest.mark.parametrize("scale", [0.25, 0.5, 1, 2, 4])
def test_count_is_the_same_at_another_scale(scale):
    def draw_discs(centers, scale):
        rows, columns = np.indices((round(448 * scale),) * 2) / scale
        return np.any([np.hypot(rows - 4 * y, columns - 4 * x) <= 24 for y, x in centers], 0)

    support = draw_discs(APART, 1)
    rule = objects.fit_object_rule([(list(objects.find_components(support)), support.shape)])
    for centers in (APART, APART[:1], [*APART, (50, 50), (50, 60.5)]):
        assert len(objects.find_class_objects(draw_discs(centers, scale), rule).counted) == len(centers)
    small_objects = np.pad(draw_discs(APART, 0.25), (0, 336))  # in an image of the supports' size
    assert len(objects.find_class_objects(small_objects, rule).counted) == 4
    assert not objects.find_class_objects(np.pad(draw_discs(APART[:1], 0.25), (0, 336)), rule).counted  # a lone speck


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("count", [3, 4, 7])
def test_bands_flag_selects_channels(count, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, count)).astype(dtype)
    write_geotiff("a.tif", pixels)
    assert np.allclose(read_image(Path("a.tif")), pixels[..., :3], atol=4)
    assert np.allclose(read_image(Path("a.tif"), bands=(count, 1, 2)), pixels[..., [count - 1, 0, 1]], atol=4)
    with pytest.raises(OSError, match=f"has {count} bands"):
        read_image(Path("a.tif"), bands=(1, 2, 8))


def test_geotiff_outputs_keep_georeference_and_bands(run_predict, model, capsys):
    image = np.array(make_synthetic_sample(0, np.random.default_rng(0))[0])
    for name, transform in {"a": NORTH_UP, "b": TURNED}.items():
        write_geotiff(f"{name}.tif", np.dstack([0 * image[..., :2], image]), transform=transform)
    run_predict("a.tif b.tif --bands 3,4,5 --format probabilities --out out")
    assert "5 bands. 3,4,5 serve" in capsys.readouterr().out
    for name, transform in {"a": NORTH_UP, "b": TURNED}.items():
        with rasterio.open(f"out/masks/{name}.tif") as mask:
            assert (mask.crs, mask.transform) == ("EPSG:25832", transform)
            assert np.array_equal(mask.read(1), model.predict(image))
    assert all(float(row["area_m2"]) == int(row["pixels"]) / 4 for row in read_table("out/areas.csv"))
    for name, transform in {"a": NORTH_UP, "b": TURNED}.items():
        with rasterio.open(f"out/probabilities/{name}.tif") as raster:
            assert (raster.crs, raster.transform) == ("EPSG:25832", transform)
            assert np.allclose(raster.read(), model.probabilities(image), atol=1e-4)

    model.bands = (3, 4, 5)
    model.save("bands.pt")
    assert np.array_equal(Segmenter.load("bands.pt", None, "cpu", "fp32").predict("a.tif"), model.predict(image))


@pytest.mark.parametrize("tile", [None, 60])
def test_probabilities_agree_with_the_mask(model, tile, monkeypatch):
    image, target = make_synthetic_sample(10, np.random.default_rng(0))
    for fitter in [None, {"names": ["a"]}, {"names": ["b"], "tile": 70, "quick": True}]:
        if fitter:
            first = len(model.added)
            model.add_classes(*make_synthetic_supports([first, first + 5], [first + 1]), forecast=False, **fitter)
        actual = model.probabilities(image, tile)
        assert actual.shape == (len(model.classes), *target.shape)
        assert np.array_equal(actual.argmax(0), model.predict(image, tile))
        assert np.allclose(actual.sum(0), 1, atol=1e-5)
        assert (actual.topk(2, 0).values.diff(dim=0).abs() < 1e-4).float().mean() < 0.005  # few needed the tie-break
    monkeypatch.setattr("models.segmenter.stitching.MAX_PROBABILITIES", 1000)
    with pytest.raises(InputError, match="limit"):
        model.probabilities(image)
