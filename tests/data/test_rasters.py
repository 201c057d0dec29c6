"""TIFF layouts, the stretch of deep rasters, and damaged image files."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image
from rasterio.enums import ColorInterp

from rsablate.data import images, rasters
from rsablate.data.images import read_header, read_image
from rsablate.data.views import load_views
from rsablate.errors import UserError

RGB = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
DEEP_RGB = RGB.astype(np.uint16) * 4 + 5000


def write_tiff(path, pixels, mask=None, colors=None, **profile):
    height, width, count = pixels.shape
    profile = {"transform": rasterio.Affine.scale(2, -2), "dtype": pixels.dtype} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
        if colors:  # after the pixels, so that the photometric tag still says RGB
            file.colorinterp = [ColorInterp[color] for color in colors]
        if mask is not None:
            file.write_mask(mask)
    return path


def write_pages(path, pages):
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others)
    return path


@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[0, 0], 65535), (np.s_[0, 0], 8191), (np.s_[0, 0], 0), (np.s_[:7, :7], 65535)],
    ids=["saturated", "saturated_at_13_bits", "dead", "saturated_patch"],
)
def test_outliers_do_not_change_the_stretch(tmp_path, region, value):
    pixels = DEEP_RGB.copy()
    pixels[region] = value
    assert np.array_equal(read_image(write_tiff(tmp_path / "a.tif", pixels))[8:], RGB[8:])


@pytest.mark.parametrize("noise_amplitude", [0, 20])
def test_small_object_on_uniform_background_is_not_clipped(tmp_path, noise_amplitude):
    pixels = np.random.default_rng(0).integers(300, 301 + noise_amplitude, (256, 256, 1), np.uint16)
    pixels[10:14, 10:16], pixels[10:14, 16:22], pixels[99, 99] = 810, 1320, 65535
    rgb = read_image(write_tiff(tmp_path / "a.tif", pixels))
    assert rgb[10, [10, 16], 0].tolist() == [128, 255] and rgb[20:90].max() <= 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, 0, 3e38, -3e38])
def test_constant_raster_is_black(tmp_path, value):
    assert not read_image(write_tiff(tmp_path / "a.tif", np.full((4, 4, 1), value, np.float32))).any()


def test_large_raster_has_one_stretch_for_all_rows(tmp_path, monkeypatch):
    for name, value in {
        "MAX_SAMPLED_PIXELS": 1000,
        "PIXELS_PER_READ": 450,
        "PIXELS_PER_FLOAT_STRIP": 200,
    }.items():
        monkeypatch.setattr(rasters, name, value)
    monkeypatch.setattr(images, "MAX_IN_MEMORY_PIXELS", 100)
    scene = images.open_scene(write_tiff(tmp_path / "a.tif", DEEP_RGB), None, None)
    assert isinstance(scene, rasters.RasterRows) and np.array_equal(scene[5:40], RGB[5:40])


@pytest.mark.parametrize(
    ("source", "is_deep"),
    [
        *((source, is_deep) for source in ("nodata", "mask", "sidecar") for is_deep in (False, True)),
        ("alpha", True),
    ],
)
def test_masked_pixels_are_black_and_excluded_from_the_stretch(tmp_path, source, is_deep):
    pixels, mask, path = (DEEP_RGB if is_deep else RGB).copy(), np.ones((48, 64), bool), tmp_path / "a.tif"
    pixels[:16], mask[:16] = 200, False
    if source == "nodata":
        write_tiff(path, pixels, nodata=200)
    elif source == "alpha":
        write_tiff(path, np.dstack([pixels, mask * np.uint16(65535)]), photometric="rgb", alpha="yes")
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=source == "mask"):
            write_tiff(path, pixels, mask)
    assert np.array_equal(read_image(path), RGB * mask[..., None])


def test_sparse_tiles_are_nodata(tmp_path):
    profile = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
    pixels = DEEP_RGB.copy()
    pixels[:16] = 7
    rgb = read_image(write_tiff(tmp_path / "a.tif", pixels, nodata=7, **profile))
    assert not rgb[:16].any() and np.array_equal(rgb[16:], RGB[16:])
    expected = RGB * (np.arange(48) >= 16)[:, None, None].astype(np.uint8)
    assert np.array_equal(read_image(write_tiff(tmp_path / "b.tif", expected, **profile)), expected)


@pytest.mark.parametrize(
    "profile",
    [
        {"compress": "webp", "webp_lossless": True},
        {"compress": "zstd", "predictor": 2},
        {"compress": "lerc"},
        {"compress": "lzw", "interleave": "band"},
        {"bigtiff": "yes"},
        {"endianness": "big"},
        {"bigtiff": "yes", "endianness": "big"},
        {"photometric": "minisblack"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_every_encoding_gives_the_same_pixels(tmp_path, profile):
    assert np.array_equal(read_image(write_tiff(tmp_path / "a!b?c#d %20.tif", RGB, **profile)), RGB)


def test_color_tags_set_the_band_order(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB[..., ::-1], colors=["blue", "green", "red"])
    assert np.array_equal(read_image(path), RGB)
    assert np.array_equal(read_image(path, bands=[1, 2, 3]), RGB[..., ::-1])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "inverted"])
def test_8_bit_modes_match_pillow(tmp_path, mode):
    if mode == "inverted":
        write_tiff(tmp_path / "a.tif", RGB[..., :1], photometric="miniswhite")
    else:
        Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif")
    with Image.open(tmp_path / "a.tif") as image:
        assert np.array_equal(read_image(tmp_path / "a.tif"), image.convert("RGB"))


def test_4_bit_gray_is_scaled(tmp_path):
    values = RGB[..., :1] // 16
    assert (read_image(write_tiff(tmp_path / "a.tif", values, nbits=4)) == values * 17).all()


@pytest.mark.parametrize("pixels", [RGB, DEEP_RGB], ids=["uint8", "uint16"])
def test_single_band_pages_are_bands(tmp_path, pixels):
    path = write_pages(tmp_path / "页 1.tif", [*pixels.transpose(2, 0, 1), pixels[..., 0]])
    assert np.array_equal(read_image(path), RGB)
    assert np.array_equal(read_image(path, bands=[3, 2, 4]), RGB[..., ::-1])
    assert "4 × uint" in read_header(path).raster


def test_other_pages_and_overviews_are_not_bands(tmp_path):
    path = write_pages(tmp_path / "a.tif", [RGB[..., 0], RGB[:9, :9, 1], RGB[:5, :5, 2]])
    assert (read_image(path) == RGB[..., :1]).all() and "page 1 of 3" in read_header(path).raster
    with rasterio.open(write_tiff(tmp_path / "b.tif", RGB[..., :1]), "r+") as file:
        file.build_overviews([2, 4])
    assert read_header(tmp_path / "b.tif").raster is None


def test_pages_of_different_dtypes_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"a\.tif: has uint8 on page 1 and uint16 on page 2"):
        read_image(write_pages(tmp_path / "a.tif", [RGB[..., 0], DEEP_RGB[..., 1], RGB[..., 2]]))


@pytest.mark.parametrize("fraction", [0.1, 0.34, 0.5, 0.67, 0.9])
def test_truncated_pages_are_rejected(tmp_path, fraction):
    path = write_pages(tmp_path / "a.tif", RGB.transpose(2, 0, 1))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=r"a\.tif: cannot be decoded"):
        read_image(path)


def test_orientation_does_not_rotate_a_georeferenced_tiff(tmp_path):
    tags = {ExifTags.Base.Orientation: 6, 33550: (2.0, 2.0, 0.0), 33922: (0.0, 0.0, 0.0, 5.0, 5.0, 0.0)}
    Image.fromarray(RGB).save(tmp_path / "a.tif", tiffinfo=tags)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.tif", "PNG")
    for path in (tmp_path / "a.tif", write_tiff(tmp_path / "a.png", DEEP_RGB)):
        assert np.array_equal(read_image(path), RGB)


@pytest.mark.parametrize("suffix", ["", ".msk", ".ovr"])
def test_virtual_raster_is_rejected(tmp_path, suffix):
    path = write_tiff(tmp_path / "a.tif", RGB)
    virtual_raster = '<VRTDataset rasterXSize="64" rasterYSize="48"><VRTRasterBand band="1"/></VRTDataset>'
    (tmp_path / f"a.tif{suffix}").write_text(virtual_raster)
    with pytest.raises(UserError, match=r"a\.tif: cannot be decoded"):
        read_image(path)


def test_reference_to_an_overview_file_is_rejected(tmp_path):
    with rasterio.open(write_tiff(tmp_path / "a.tif", RGB), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(tmp_path / "other.vrt"))
    with pytest.raises(UserError, match="OVERVIEW_FILE"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("pixels", "profile", "value_range", "is_revised"),
    [
        (RGB, {}, None, False),
        (RGB, {"nodata": 0}, None, False),
        (np.dstack([RGB, RGB[..., :1]]), {}, None, False),
        (DEEP_RGB, {"nodata": 0}, (0, 9000), False),
        (DEEP_RGB, {}, None, True),
        (DEEP_RGB, {"mask": True}, (0, 9000), True),
        (RGB, {"colors": ["blue", "green", "red"]}, None, True),
    ],
)
def test_pixel_key_is_the_digest_unless_decoding_was_revised(
    tmp_path, pixels, profile, value_range, is_revised
):
    header = read_header(write_tiff(tmp_path / "a.tif", pixels, **profile))
    assert (
        images.compute_pixel_key(tmp_path, "a.tif", "digest", header, value_range) != "digest"
    ) == is_revised


def test_new_sidecar_mask_changes_fingerprint_and_cached_pixels(load_files, make_sample, tmp_path):
    content = write_tiff(tmp_path / "a.tif", RGB).read_bytes()
    before = load_files("yolo", make_sample("yolo") | {"val/images/e.tif": content, "val/labels/e.txt": ""})
    assert load_views(before, "val", 64).pixels[-1, :48].any()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_tiff(tmp_path / "b.tif", RGB, np.zeros((48, 64), bool))
    after = load_files("yolo", {"val/images/e.tif.msk": (tmp_path / "b.tif.msk").read_bytes()})
    assert after.fingerprint != before.fingerprint and not load_views(after, "val", 64).pixels[-1, :48].any()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
def test_jpeg_may_lack_only_its_end_marker(tmp_path, factory, options):
    content, path = factory.encode_image(**options), tmp_path / "a.jpg"
    for missing_count in (1, 2):
        path.write_bytes(content[:-missing_count])
        assert np.array_equal(read_image(path), Image.open(io.BytesIO(content)))
    restart_offsets = [content.rfind(b"\xff\xd2") + offset for offset in (0, 2) if "restart" in str(options)]
    for length in (len(content) - 10, len(content) - 200, *restart_offsets):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=r"a\.jpg: cannot be decoded"):
            read_image(path)


def declare_size(content, image_format, side):
    """Return an encoded image whose header declares `side` × `side` pixels."""
    if image_format == "PNG":
        chunk = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
        return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    if image_format == "BMP":
        return content[:18] + struct.pack("<II", side, side) + content[26:]
    offset = content.index(b"\xff\xc0") + 5
    return content[:offset] + struct.pack(">HH", side, side) + content[offset + 4 :]


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(("side", "expected"), [(31_000, "is truncated"), (60_000, "over the limit")])
def test_huge_header_is_rejected_without_decoding(
    load_files, make_sample, factory, image_format, side, expected
):
    content = declare_size(factory.encode_image(format=image_format), image_format, side)
    with pytest.raises(UserError, match=rf"val/images/d\.jpg: .*{expected}"):
        load_files("yolo", make_sample("yolo") | {"val/images/d.jpg": content})


@pytest.mark.parametrize(
    ("mode", "options"), [("1", {"format": "PNG"}), ("RGB", {"format": "PNG"}), ("L", {"format": "JPEG"})]
)
def test_highly_compressed_image_is_accepted(tmp_path, mode, options):
    Image.new(mode, (2000, 2000)).save(tmp_path / "a", optimize=True, **options)
    assert read_header(tmp_path / "a").width == 2000


def test_memory_error_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_convert_to_rgb_array", lambda *_: np.empty(2**60, np.uint8))
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"a\.png: does not fit in the available memory"):
        read_image(tmp_path / "a.png")


@pytest.mark.slow
def test_rasterio_is_not_imported_for_other_formats(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    script = "import sys, rsablate.data.images as images; images.read_image(sys.argv[1]); "
    script += "sys.exit('rasterio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"]).returncode == 0
