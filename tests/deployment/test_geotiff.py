import json
import math

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from rsablate.data import images
from rsablate.data.rasters import RasterRows
from rsablate.data.readers.listing import BOX_COLUMNS

BOX = (200, 100, 232, 116)
EARTH_RADIUS = 6378137
NORTH_UP = Affine(0.5, 0, 12_950_000, 0, -0.5, 4_850_000)
ROTATED = Affine(0.4, -0.3, 12_950_000, -0.3, -0.4, 4_850_000)
SOUTH_UP = Affine(0.5, 0, 12_950_000, 0, 0.5, 4_850_000)


def apply_affine(mapping, x, y):
    return np.reshape(mapping, (3, 3))[:2] @ (x, y, 1)


def write_tiff(path, pixels, **georeference):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **georeference) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


@pytest.fixture
def predict_rings(make_stub_predictor, draw_red_boxes, tmp_path):
    def predict(**georeference):
        scene = write_tiff(tmp_path / "场景.tif", draw_red_boxes(320, 192, BOX), **georeference)
        make_stub_predictor(window=64, pictures=False)(scene, tmp_path)
        [feature] = json.loads((tmp_path / "场景.tif.boxes.geojson").read_bytes())["features"]
        assert [feature["properties"][corner] for corner in BOX_COLUMNS] == list(BOX)
        geometry = feature["geometry"]
        polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
        rings = [np.array(ring) for [ring] in polygons]
        for ring in rings:
            x, y = (ring - ring[0]).T
            assert (ring[0] == ring[-1]).all() and (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() > 0
        return rings

    return predict


@pytest.mark.parametrize("control_points", [False, True])
@pytest.mark.parametrize("mapping", [NORTH_UP, ROTATED, SOUTH_UP])
def test_coordinates_match_the_mercator_formulas(predict_rings, mapping, control_points):
    gcps = [GroundControlPoint(y, x, *apply_affine(mapping, x, y)) for x in (0, 320) for y in (0, 192)]
    [ring] = predict_rings(crs="EPSG:3857", **({"gcps": gcps} if control_points else {"transform": mapping}))
    for east, north in (apply_affine(mapping, x, y) for x in BOX[::2] for y in BOX[1::2]):
        radians = east / EARTH_RADIUS, math.atan(math.sinh(north / EARTH_RADIUS))
        assert np.abs(ring - np.degrees(radians)).max(axis=1).min() < 2e-8


def test_utm_origin_is_on_the_equator_at_the_central_meridian(predict_rings):
    [ring] = predict_rings(crs="EPSG:32650", transform=Affine(2, 0, 500_000 - 2 * BOX[0], 0, -2, 2 * BOX[1]))
    assert ring[0] == pytest.approx((117, 0), abs=2e-8)


@pytest.mark.parametrize("georeference", ["transform", "control_points", "projected"])
@pytest.mark.parametrize(
    ("west", "expected"),
    [
        (179.9, [[179.9, 179.932]]),
        (179.968, [[179.968, 180]]),
        (179.99, [[179.99, 180], [-180, -179.978]]),
        (180, [[-180, -179.968]]),
        (180.05, [[-179.95, -179.918]]),
        (200, [[-160, -159.968]]),
    ],
)
def test_longitudes_are_wrapped_and_cut_at_the_antimeridian(predict_rings, georeference, west, expected):
    mapping = Affine(0.001, 0, west - 0.001 * BOX[0], 0, -0.001, 10)
    corners = [(y, x, *apply_affine(mapping, x, y)) for x in (0, 320) for y in (0, 192)]
    gcps = [GroundControlPoint(row, column, (x + 180) % 360 - 180, y) for row, column, x, y in corners]
    meters = [value * math.radians(EARTH_RADIUS) for value in mapping[:6]]
    options = {
        "transform": {"crs": "EPSG:4326", "transform": mapping},
        "control_points": {"crs": "EPSG:4326", "gcps": gcps},
        "projected": {"crs": "EPSG:3857", "transform": Affine(*meters)},
    }
    actual = [[ring[:, 0].min(), ring[:, 0].max()] for ring in predict_rings(**options[georeference])]
    assert np.array(actual) == pytest.approx(np.array(expected), abs=2e-8)


def test_saturated_pixel_loses_no_detection(make_stub_predictor, draw_red_boxes, tmp_path):
    stored = draw_red_boxes(320, 192, BOX).astype(np.uint16) * 8
    stored[0, 0] = 65535
    scene = write_tiff(tmp_path / "a.tif", stored, crs="EPSG:3857", transform=NORTH_UP)
    assert make_stub_predictor(window=64)(scene)[BOX_COLUMNS].to_numpy().tolist() == [list(BOX)]


def test_geotiff_without_objects_gives_an_empty_collection(make_stub_predictor, draw_red_boxes, tmp_path):
    scene = write_tiff(tmp_path / "a.tif", draw_red_boxes(64, 64), crs="EPSG:3857", transform=NORTH_UP)
    assert make_stub_predictor()(scene, tmp_path).empty
    assert json.loads((tmp_path / "a.tif.boxes.geojson").read_bytes())["features"] == []


def test_tiff_without_georeference_gives_no_geojson(make_stub_predictor, draw_red_boxes, tmp_path):
    Image.fromarray(draw_red_boxes(320, 192, BOX)).save(tmp_path / "a.tif")
    assert len(make_stub_predictor()(tmp_path / "a.tif", tmp_path)) == 1
    assert not list(tmp_path.glob("*.geojson"))


def test_stored_bands_and_value_range_are_applied(make_stub_predictor, edit_result, draw_red_boxes, tmp_path):
    stored = np.dstack([np.zeros((192, 320)), draw_red_boxes(320, 192, BOX)[..., ::-1]]).astype(np.uint16) * 8
    scene = write_tiff(tmp_path / "a.tif", stored, crs="EPSG:3857", transform=NORTH_UP)
    assert make_stub_predictor()(scene).empty
    edit_result(lambda result: result["settings"]["data"].update(bands=[4, 3, 2], value_range=[0, 2047]))
    assert make_stub_predictor(window=64)(scene)[BOX_COLUMNS].to_numpy().tolist() == [list(BOX)]
    assert make_stub_predictor(data={"value_range": [0, 60_000]})(scene).empty


def test_summary_states_the_conversion_of_a_16_bit_image(make_stub_predictor, draw_red_boxes, tmp_path):
    stored = draw_red_boxes(64, 64, (8, 8, 24, 24)).astype(np.uint16) * 8
    scene = write_tiff(tmp_path / "a.tif", stored, crs="EPSG:3857", transform=NORTH_UP)
    summary = make_stub_predictor().predict(scene).format_summary()
    assert "1 image of 3 × uint16" in summary and "data.value_range" in summary


@pytest.mark.parametrize("kind", ["RGB", "L", "P", "uint16"])
def test_large_tiff_is_read_lazily_with_identical_pixels(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(images, "MAX_IN_MEMORY_PIXELS", 100)
    path, pixels = (
        tmp_path / "a.tif",
        np.random.default_rng(0).integers(256, size=(1100, 9, 3), dtype=np.uint8),
    )
    if kind == "uint16":
        write_tiff(path, pixels * np.uint16(7), crs="EPSG:3857", transform=NORTH_UP)
    else:
        Image.fromarray(pixels).convert(kind).save(path)
    scene = images.open_scene(path, None, None)
    assert isinstance(scene, RasterRows)
    assert np.array_equal(scene[30:1090], images.read_image(path)[30:1090])
