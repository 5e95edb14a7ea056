import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import measure

from engine.labels.formats import read_split_directories
from engine.photos import measures, objects
from engine.photos.objects import Region


def make_disc(radius, center=(100, 100), shape=(200, 200)):
    rows, columns = np.indices(shape)
    return np.hypot(rows - center[0] - 0.3, columns - center[1] - 0.2) <= radius


def make_curve(points, width, shape=(200, 200)):
    """Drawn eight times as large, so that its width is true."""
    large = np.zeros([8 * side for side in shape], np.uint8)
    cv2.polylines(large, [np.int32(8 * np.array(points))], False, 1, 8 * width)
    return large[4::8, 4::8] > 0


def make_wave(row=100):
    x = np.linspace(15, 185, 400)
    return np.column_stack([x, row + 30 * np.sin(x / 18)])


def get_only_region(mask):
    [region] = objects.find_components(mask)
    return region


def fit_rule(*images):
    return objects.fit_object_rule([([get_only_region(mask) for mask in drawn], drawn[0].shape) for drawn in images])


@pytest.mark.parametrize("radius", [10, 30, 90])
def test_disc_measurements(radius):
    mask = get_only_region(make_disc(radius)).mask
    assert measures.measure_perimeter(mask) == pytest.approx(2 * np.pi * radius, rel=0.03)
    assert measures.measure_length(mask) == pytest.approx(2 * radius, rel=0.03)


@pytest.mark.parametrize(("inner", "outer"), [(20, 26), (50, 70), (87, 90)])
def test_ring_measurements(inner, outer):
    mask = get_only_region(make_disc(outer) & ~make_disc(inner)).mask
    assert measures.measure_perimeter(mask) == pytest.approx(2 * np.pi * (inner + outer), rel=0.03)
    assert measures.measure_length(mask) == pytest.approx(np.pi * (inner + outer), rel=0.03)


@pytest.mark.parametrize("width", [3, 5, 9])
@pytest.mark.parametrize("points", [make_wave(), [(10, 20), (190, 95)], [(10, 50), (190, 50)], [(20, 20), (170, 170)]])
def test_curve_measurements(points, width):
    mask = get_only_region(make_curve(points, width)).mask
    middle = np.hypot(*np.diff(points, axis=0).T).sum()
    assert measures.measure_length(mask) == pytest.approx(middle + width, rel=0.03)
    assert measures.measure_perimeter(mask) == pytest.approx(2 * middle + np.pi * width, rel=0.03)


def test_wide_object_is_measured_on_a_coarser_grid_with_its_thin_parts():
    shape = (1300, 1700)
    ring = make_disc(600, (650, 650), shape) & ~make_disc(400, (650, 650), shape)
    ring[651, 1200:1650] = True  # one pixel wide, from the ring's middle at column 1150
    mask = get_only_region(ring).mask
    assert objects.reduce_mask(mask)[1] > 4
    assert objects.measure_width(mask) == pytest.approx(200, rel=0.05)
    assert measures.measure_length(mask) == pytest.approx(np.pi * 1000 + 500, rel=0.03)


def test_wide_objects_are_split_as_at_full_resolution(monkeypatch):
    mask = make_disc(200, (250, 250), (500, 850)) | make_disc(180, (250, 590), (500, 850))
    rule = objects.build_rule_for_width(380)
    actual = objects.build_instance_map(objects.find_class_objects(mask, rule).counted, mask.shape)
    monkeypatch.setattr(objects, "REDUCED_WIDTH", 1000)
    expected = objects.build_instance_map(objects.find_class_objects(mask, rule).counted, mask.shape)
    assert actual.max() == 2
    assert np.array_equal(actual > 0, mask)
    assert np.count_nonzero(actual != expected) < 0.005 * np.count_nonzero(mask)


@pytest.mark.parametrize("corner", [(0, 0), (3, 4), (4, 7)])
def test_find_components_keeps_opencv_order_at_any_offset(corner):
    """The journal keeps their confidences in that order."""
    mask = np.pad(np.random.default_rng(0).random((30, 40)) < 0.2, np.c_[corner, (5, 5)])
    _, ids = cv2.connectedComponentsWithStats(mask.view(np.uint8))[:2]
    assert np.array_equal(objects.build_instance_map(objects.find_components(mask), mask.shape), ids)


def test_distance_transform_equals_scipy():
    """If not, one mask's outputs could part a clump in different places."""
    for side in range(20, 60):
        mask = np.random.default_rng(side).random((side, 2 * side)) < 0.99
        expected = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1].astype(np.float32)
        assert np.array_equal(objects.compute_distance_transform(mask), expected)


def test_length_includes_branches_and_prunes_spurs():
    cross = make_curve([(20, 100), (180, 100)], 7) | make_curve([(100, 100), (100, 180)], 7)
    bumps = make_disc(3, (96, 40)) | make_disc(3, (96, 70)) | make_disc(3, (103, 150))
    assert measures.measure_length(get_only_region(cross | bumps).mask) == pytest.approx(160 + 80 + 1.5 * 7, rel=0.03)


def test_fit_object_rule_on_discs_sets_neck_and_min_area():
    rule = fit_rule([make_disc(12, (row, 50)) for row in (30, 80, 130)])
    assert rule.width == pytest.approx(24, abs=2)
    component = make_disc(12, (50, 50)) | make_disc(12, (50, 70)) | make_disc(9, (66, 78))
    component[48:51, 48:51] = False  # a flaw in the prediction
    counted, too_small = objects.find_class_objects(
        component | make_disc(3, (150, 150)) | make_disc(14, (150, 50)), rule
    )
    assert len(counted) == 4
    assert len(too_small) == 1
    assert np.array_equal(objects.build_instance_map(counted, component.shape)[:100] > 0, component[:100])


def test_fit_object_rule_ignores_isolated_pixels():
    discs = [make_disc(12, (row, 50)) for row in (30, 80, 130)]
    assert fit_rule(discs + [make_disc(0.5, (row, 150)) for row in range(10, 190, 20)]) == fit_rule(discs)


def test_elongated_and_border_regions_are_not_split_or_dropped():
    cracks = fit_rule(*([make_curve(make_wave(row), 3)] for row in (40, 100, 150)))
    beaded = make_curve(make_wave(), 2) | make_disc(6, (78, 72)) | make_disc(6, (130, 141))
    counted, too_small = objects.find_class_objects(beaded | make_curve([(10, 190), (40, 190)], 1), cracks)
    assert (cracks.neck, len(counted), len(too_small)) == (0, 2, 0)
    sky = np.indices((200, 200))[0] < 60
    assert fit_rule([sky], [sky], [sky]).neck == 0
    assert len(objects.find_class_objects(make_curve(make_wave(), 5), objects.build_rule_for_width(5)).counted) == 1


def test_count_matches_on_hand_computed_case():
    targets = [Region(np.ones((2, 4), bool), 0, 0), Region(np.ones((2, 4), bool), 0, 5)]
    actual = [Region(np.ones((2, 3), bool), 0, 0), Region(np.ones((2, 2), bool), 0, 5)]  # IoUs of 0.75 and 0.5
    assert objects.count_matches(targets, actual, (10, 10)) == 1


@pytest.mark.parametrize("form", ["labelme", "coco", "yolo", "ids"])
def test_each_format_preserves_touching_instances(form):
    corners = [np.array([[0, 5], [9, 5], [9, 15], [0, 15]]) + np.array([9 * number, 0]) for number in range(10)]
    for directory in ("images", "labels", "masks"):
        Path("set", directory).mkdir(parents=True)
    Image.new("RGB", (100, 20)).save("set/images/a.png")
    Path("set/classes.txt").write_text("cell")
    if form == "ids":
        Image.fromarray(np.arange(1, 11, dtype=np.uint16).repeat(10)[None].repeat(20, 0)).save("set/masks/a.png")
    else:
        shutil.rmtree("set/masks")
    if form == "labelme":
        shapes = [{"label": "cell", "points": points.tolist()} for points in corners]
        Path("set/images/a.json").write_text(json.dumps({"shapes": shapes}))
    if form == "coco":
        drawn = [{"image_id": 1, "category_id": 1, "segmentation": [x.ravel().tolist()]} for x in corners]
        lists = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cell"}]}
        Path("set/coco.json").write_text(json.dumps(lists | {"annotations": drawn}))
    if form == "yolo":
        lines = [" ".join(map(str, [0, *(points / (100, 20)).ravel()])) for points in corners]
        Path("set/labels/a.txt").write_text("\n".join(lines))
    [[sample]] = read_split_directories([Path("set")]).samples
    assert len(objects.list_labeled_objects(sample.load_labels(), None, 1)) == 1
    assert len(objects.list_labeled_objects(sample.load_labels(), sample.load_instance_ids(), 1)) == 10


@pytest.mark.parametrize("density", [0.1, 0.5, 0.9])
def test_perimeter_equals_that_of_smoothed_marching_squares(density):
    for seed in range(20):
        mask = np.random.default_rng(seed).random((1 + seed, 23)) < density
        expected = 0
        for contour in measure.find_contours(np.pad(mask, 1), 0.5, fully_connected="high"):
            steps = np.diff(contour, axis=0)
            if len(steps) > 10:
                steps = ndimage.convolve1d(steps, np.array([1, 2, 3, 2, 1]) / 9, axis=0, mode="wrap")
            expected += np.hypot(*steps.T).sum()
        assert measures.measure_perimeter(mask) == pytest.approx(expected)
