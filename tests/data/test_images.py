import io

import cv2
import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image, ImageOps

from rsablate.data.images import read_header, read_image
from rsablate.data.problems import ProblemKind
from rsablate.errors import UserError

RAMP = np.arange(48 * 64).reshape(48, 64)


def write_geotiff(path, bands, **profile):
    shape = {"count": len(bands), "height": 48, "width": 64, "transform": rasterio.Affine.scale(2, -2)}
    with rasterio.open(path, "w", driver="GTiff", dtype=bands.dtype, **shape, **profile) as file:
        file.write(bands)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("LA", "png"),
        ("RGBA", "png"),
        ("P", "png"),
        ("RGBA", "tif"),
        ("CMYK", "jpg"),
        ("L", "bmp"),
    ],
)
def test_every_mode_is_converted_to_rgb(tmp_path, mode, suffix):
    path = tmp_path / f"图 像.{suffix}"
    Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode).save(path)
    assert read_image(path).shape == (4, 6, 3)
    assert (read_image(path) == 102).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, factory, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(io.BytesIO(factory.encode_image())).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(read_image(path), expected)
    assert read_header(path)[:2] == ((48, 64) if orientation > 4 else (64, 48))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_labelled_before_exif_rotation_are_rotated(load_files, make_sample, factory, orientation):
    pixels, exif, buffer = np.zeros((48, 64), np.uint8), Image.Exif(), io.BytesIO()
    pixels[4:14, 40:60], exif[ExifTags.Base.Orientation] = 255, orientation
    Image.fromarray(pixels).save(buffer, "PNG", exif=exif)
    files = {
        "val/images/e.png": buffer.getvalue(),
        "val/xml/e.xml": factory.format_voc([("ship", 40, 4, 60, 14)]),
    }
    dataset = load_files("voc", make_sample("voc") | files)
    box = dataset.boxes.iloc[-1]
    assert Image.fromarray(dataset.read_image(box.image_index)).getbbox() == (box.x1, box.y1, box.x2, box.y2)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_are_scaled_without_clipping(tmp_path, suffix, channels):
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), np.dstack([RAMP + 500] * channels).astype(np.uint16))
    assert np.abs(read_image(path) - (RAMP * 255 / RAMP.max())[..., None]).max() <= 0.51
    assert read_image(path, value_range=(0, 1000))[0, 0].tolist() == [128] * 3


@pytest.mark.parametrize(("count", "dtype"), [(4, "uint8"), (8, "uint16")])
def test_bands_are_selected_and_reported(load_files, make_sample, tmp_path, count, dtype):
    bands = np.stack([np.full((48, 64), 10 * band, dtype) for band in range(1, count + 1)])
    content = write_geotiff(tmp_path / "a.tif", bands, photometric="minisblack").read_bytes()
    files = make_sample("yolo") | {"val/images/e.tif": content, "val/labels/e.txt": ""}
    dataset = load_files("yolo", files, bands=[4, 3, 2], value_range=[0, 255])
    assert dataset.read_image(4)[0, 0].tolist() == [40, 30, 20]
    assert [problem.kind for problem in dataset.problems] == [ProblemKind.converted]
    assert f"{count} × {dtype}" in dataset.format_summary()[1] and "[4,3,2]" in dataset.format_summary()[1]
    with pytest.raises(UserError, match="has no band 9"):
        read_image(tmp_path / "a.tif", bands=[9])


def test_nodata_is_excluded_from_value_range(tmp_path):
    values = (RAMP / 1000).astype(np.float32)
    values[1, :3] = -9999, np.nan, np.inf
    rgb = read_image(write_geotiff(tmp_path / "a.tif", values[None], nodata=-9999))
    assert rgb[1, :3].max() == 0
    assert len(np.unique(rgb)) == 256


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_truncated_image_error_names_file(tmp_path, factory, suffix):
    path = tmp_path / f"cut.{suffix}"
    path.write_bytes(factory.encode_image(format=Image.registered_extensions()[path.suffix])[:1200])
    with pytest.raises(UserError, match=rf"cut.{suffix}: cannot be decoded"):
        read_image(path)


@pytest.mark.parametrize(("count", "bands", "expected"), [(4, [4, 1, 2], [40, 10, 20]), (2, [2], [20] * 3)])
def test_band_tagged_as_alpha_can_be_selected(tmp_path, count, bands, expected):
    values = np.stack([np.full((48, 64), 10 * band, np.uint8) for band in range(1, count + 1)])
    assert read_image(write_geotiff(tmp_path / "a.tif", values), bands)[0, 0].tolist() == expected


def test_uint8_nodata_requires_all_bands(tmp_path):
    values = np.full((5, 48, 64), 255, np.uint8)
    values[0, 0, 0] = 250
    assert read_image(write_geotiff(tmp_path / "a.tif", values, nodata=255))[0, :2].tolist() == [
        [250, 255, 255],
        [0, 0, 0],
    ]


def test_rgb_bands_can_be_reordered(tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (2, 2), (10, 20, 30)).save(path)
    assert read_image(path, bands=[3, 2, 1])[0, 0].tolist() == [30, 20, 10]
    assert read_image(path, bands=[2])[0, 0].tolist() == [20, 20, 20]
    with pytest.raises(UserError, match="has no band 4, only 3"):
        read_image(path, bands=[4])


def test_boxes_outside_declared_exif_size_are_not_rotated(load_files, make_sample, factory):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    xml = factory.format_voc([("ship", 4, 40, 14, 60)])  # y2 = 60 exceeds the declared height of 48
    files = {"val/images/e.jpg": factory.encode_image(exif=exif), "val/xml/e.xml": xml}
    dataset = load_files("voc", make_sample("voc") | files)
    assert dataset.boxes.iloc[-1, 2:6].tolist() == [4, 40, 14, 60]
    assert [problem.kind for problem in dataset.problems] == [ProblemKind.wrong_size]
