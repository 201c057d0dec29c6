"""Image headers and decoding: GDAL for TIFF and 16-bit PNG (`rasters`), Pillow for the other formats."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from rich.console import Console
from rich.progress import track

from rsablate.data.problems import MAX_IMAGE_BYTES, MAX_PIXELS, BrokenFileError, check_file_size
from rsablate.data.rasters import RasterLayout, RasterRows, check_bands, read_layout
from rsablate.errors import UserError
from rsablate.files import compute_digest, compute_file_digest

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp")
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Increment when a raster gives different pixels, and make `compute_pixel_key` cover the affected ones.
DECODER_REVISION = 2
MAX_SIDE = 200_000
# Upper bounds of the compression: deflate at 1 bit per pixel, 1 bit per 8 × 8 block, and run-length encoding.
MAX_PIXELS_PER_BYTE = {"PNG": 1032 * 8, "JPEG": 64 * 8, "MPO": 64 * 8, "BMP": 128}
# `open_scene` streams a raster with more pixels than this from disk.
MAX_IN_MEMORY_PIXELS = 50_000_000
ROWS_PER_STRIP = 1024
# Two different endings of a JPEG file: entropy-coded data around each restart marker, then the end marker.
JPEG_ENDINGS = [
    b"".join(filler * 32 + bytes([0xFF, 0xD0 + (first_marker + index) % 8]) for index in range(9))
    + b"\xff\xd9"
    for filler, first_marker in ((b"\x11", 0), (b"\xb6", 4))
]
# Bounds of `map_images`.
MAX_THREADS = 16
MAX_PIXELS_IN_FLIGHT = 200_000_000
MAX_JOBS_IN_FLIGHT = 256

# Pillow's limit is below the size of an ordinary satellite scene; MAX_PIXELS replaces it.
Image.MAX_IMAGE_PIXELS = None

type Scene = np.ndarray | RasterRows  # (H, W, 3) uint8 RGB, in memory or read from disk by rows


class ImageHeader(NamedTuple):
    width: int  # after EXIF rotation
    height: int
    orientation: int  # the EXIF value; 5 to 8 swap width and height
    raster: str | None  # such as "4 × uint16, color bands [1,2,3]"; None for ordinary 8-bit pixels
    uses_gdal: bool = False
    is_deep: bool = False  # whether the values are scaled to 8 bits
    has_revised_layout: bool = False  # whether decoder revision 1 ignored its mask, pages or band order
    has_sidecar_layout: bool = False  # whether an .aux.xml file sets its nodata value or band order


def read_header(path: Path) -> ImageHeader:
    """Read an image's header without decoding it. Raises `BrokenFileError` if it is invalid or too large."""
    check_file_size(path, MAX_IMAGE_BYTES)
    with _translate_decoder_errors():
        with path.open("rb") as file:
            is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
        if not is_tiff:
            with Image.open(path, formats=("JPEG", "PNG", "BMP", "WEBP")) as image:
                _check_dimensions(*image.size)
                _check_encoded_size(image, path.stat().st_size)
                if not (image.format == "PNG" and ";16" in str(image.tile)):  # Pillow would drop 8 bits
                    return _create_header(image.size, _read_exif_orientation(image))
        layout = read_layout(path)
        _check_dimensions(layout.width, layout.height)
        return _create_raster_header(path, layout)


def read_image(
    path: Path, bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
) -> np.ndarray:
    """Decode an image and apply its EXIF orientation.

    Args:
        path: The image file.
        bands: One or three 1-based band numbers to use as red, green and blue. Default: the color bands.
        value_range: The values that map to 0 and 255 in data deeper than 8 bits. Default: the image's range
            without masked pixels and outliers.

    Returns:
        (H, W, 3) uint8 RGB pixels.

    Raises:
        UserError: If the file cannot be decoded.
    """
    try:
        return decode_image(Path(path), bands, value_range)
    except (BrokenFileError, OSError) as error:
        raise UserError(f"{path}: {error}") from error


def decode_image(path: Path, bands: Sequence[int] | None, value_range: Sequence[float] | None) -> np.ndarray:
    """Decode as `read_image` does, but raise `BrokenFileError` or `OSError`."""
    scene = open_scene(path, bands, value_range)
    with _translate_decoder_errors():
        return scene if isinstance(scene, np.ndarray) else scene[:]


def open_scene(path: Path, bands: Sequence[int] | None, value_range: Sequence[float] | None) -> Scene:
    """Return the pixels of `decode_image`, sliceable by row. A large raster is read lazily from disk."""
    header = read_header(path)
    with _translate_decoder_errors():
        if header.uses_gdal:
            rows = RasterRows(path, bands, value_range)
            if header.orientation == 1:
                return rows if header.width * header.height > MAX_IN_MEMORY_PIXELS else rows[:]
            return _convert_to_rgb_array(Image.fromarray(rows[:]), header.orientation)
        rgb = _convert_to_rgb_array(_decode_with_pillow(path), header.orientation)
        if bands is None:
            return rgb
        check_bands(bands, band_count=3)
        return rgb.take(np.resize(bands, 3) - 1, axis=2)


def check_decodable(path: Path) -> bool:
    """Return True, or raise as `decode_image` does. A large raster is decoded one strip at a time."""
    scene = open_scene(path, None, value_range=(0, 1))  # any range avoids the pass that computes one
    with _translate_decoder_errors():
        return all(scene[top : top + ROWS_PER_STRIP].size for top in range(0, scene.shape[0], ROWS_PER_STRIP))


def compute_pixel_key(
    root: Path, image: str, digest: str, header: ImageHeader, value_range: Sequence[float] | None
) -> str:
    """Return a hash that identifies the decoded pixels of a file, given `data.bands` and `data.value_range`.

    It is the file's `digest`, unless the pixels also depend on the decoder's revision or on a sidecar file.

    Args:
        root: The dataset root.
        image: The path of the file, relative to `root`.
        digest: The hash of its bytes.
        header: Its header, which may have been cached before a sidecar file changed.
        value_range: `data.value_range`.
    """
    if not header.uses_gdal:
        return digest
    mask_path = root / f"{image}.msk"
    mask_digest = compute_file_digest(mask_path) if mask_path.is_file() else None
    if (
        header.has_revised_layout
        or header.has_sidecar_layout
        or mask_digest
        or (root / f"{image}.aux.xml").is_file()
    ):
        with suppress(BrokenFileError):  # decoding reports it
            header = read_header(root / image)
    if header.has_revised_layout or header.has_sidecar_layout or (header.is_deep and value_range is None):
        return compute_digest([digest, DECODER_REVISION, header.raster, mask_digest])
    return digest


def map_images[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], images: pd.DataFrame, title: str
) -> Iterator[Result]:
    """Yield `function(job)` for each job in order, on a thread pool with bounded memory.

    Args:
        function: A function that decodes images.
        jobs: Its arguments.
        images: A table with `width` and `height` columns. The largest image limits the thread count.
        title: The label of the progress bar, which is shown only on a terminal.
    """
    max_pixel_count = int((images["width"] * images["height"]).max())
    thread_count = max(1, min(os.cpu_count() or 1, MAX_THREADS, MAX_PIXELS_IN_FLIGHT // max_pixel_count))
    console = Console(stderr=True)
    with ThreadPoolExecutor(thread_count) as pool:
        results = (
            result for chunk in batched(jobs, MAX_JOBS_IN_FLIGHT) for result in pool.map(function, chunk)
        )
        if console.is_terminal:
            yield from track(results, title, len(jobs), console=console, transient=True)
        else:
            yield from results


def describe_conversion(raster: str, bands: Sequence[int] | None, value_range: Sequence[float] | None) -> str:
    """Describe how `RasterRows` converts to 8-bit RGB an image whose `ImageHeader.raster` is `raster`."""
    selection = (
        f"data.bands=[{','.join(map(str, bands))}]" if bands else "those bands (data.bands selects others)"
    )
    if "uint8" in raster:
        scaling = "not scaled"
    elif value_range:
        scaling = f"{value_range[0]:g} to {value_range[1]:g} scaled to 0-255 and other values clipped"
    else:
        scaling = "its range without outliers scaled to 0-255 (data.value_range sets the range)"
    return f"{raster}; {selection}, {scaling}"


def _check_dimensions(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BrokenFileError(
            f"has {width:,} × {height:,} pixels, over the limit of {MAX_PIXELS:,} in all "
            f"or {MAX_SIDE:,} a side; split it into tiles"
        )


def _check_encoded_size(image: ImageFile.ImageFile, byte_count: int) -> None:
    """Reject a header that declares more pixels than the file can encode, before they are allocated."""
    max_ratio = MAX_PIXELS_PER_BYTE.get(image.format or "")
    if image.format == "PNG" and image.mode not in ("1", "L", "P"):  # at least 8 bits per band
        max_ratio = MAX_PIXELS_PER_BYTE["PNG"] // (8 * len(image.getbands()))
    if max_ratio and image.width * image.height > max_ratio * byte_count:
        raise BrokenFileError(
            f"is truncated: {byte_count:,} bytes cannot encode the {image.width:,} × {image.height:,} pixels "
            "of its header; replace or remove it"
        )


def _create_header(stored_size: tuple[int, int], orientation: int) -> ImageHeader:
    width, height = stored_size[::-1] if orientation > 4 else stored_size
    return ImageHeader(width, height, orientation, None)


def _create_raster_header(path: Path, layout: RasterLayout) -> ImageHeader:
    is_8_bit = layout.dtype == "uint8"
    # GDAL ignores the orientation tag. It applies to photographs, whose pixels have no map coordinates.
    stored_orientation = _read_tiff_orientation(path) if is_8_bit else 1
    orientation = 1 if layout.is_georeferenced else stored_orientation
    is_reordered = layout.color_bands not in ([1], [1, 2, 3])
    details = [
        f"{layout.band_count} × {layout.dtype}",
        f"color bands [{','.join(map(str, layout.color_bands))}]",
    ]
    if layout.page_count > 1:
        details.append("one band a page" if layout.has_bands_in_pages else f"page 1 of {layout.page_count}")
    if layout.mask:
        details.append(f"masked by {layout.mask}")
    is_converted = layout.is_deep or layout.band_count not in (1, 3) or is_reordered or len(details) > 2
    return _create_header((layout.width, layout.height), orientation)._replace(
        raster=", ".join(details) if is_converted else None,
        uses_gdal=True,
        is_deep=layout.is_deep,
        has_revised_layout=(
            layout.has_bands_in_pages
            or orientation != stored_orientation
            or (is_8_bit and (is_reordered or layout.mask is not None))
            or (not is_8_bit and (layout.palette is not None or layout.mask in ("alpha band", "mask band")))
        ),
        has_sidecar_layout=_has_sidecar_layout(path),
    )


def _has_sidecar_layout(path: Path) -> bool:
    """QGIS writes an .aux.xml file of statistics for each file that it opens, which changes no pixel."""
    sidecar_path = Path(f"{path}.aux.xml")
    content = sidecar_path.read_bytes() if sidecar_path.is_file() else b""
    return b"<NoDataValue" in content or b"<ColorInterp" in content


def _read_exif_orientation(image: Image.Image) -> int:
    # `Image.getexif` would decode an entire PNG.
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):
        exif.load(image.info.get("exif", b""))
    return _get_orientation(exif)


def _read_tiff_orientation(path: Path) -> int:
    exif = Image.Exif()
    with path.open("rb") as file, suppress(SyntaxError, struct.error):  # Pillow raises these on BigTIFF
        exif.load_from_fp(file)
    return _get_orientation(exif)


def _get_orientation(exif: Image.Exif) -> int:
    orientation = exif.get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in EXIF_TRANSPOSES else 1


def _decode_with_pillow(source: Path | BytesIO) -> Image.Image:
    with Image.open(source) as image:
        try:
            image.load()
        except OSError:
            if image.format not in ("JPEG", "MPO") or isinstance(source, BytesIO):
                raise
            # A file that lacks only its end marker decodes to the same pixels whatever data is appended.
            content = source.read_bytes().removesuffix(b"\xff")
            first, second = (_decode_with_pillow(BytesIO(content + ending)) for ending in JPEG_ENDINGS)
            if first.tobytes() != second.tobytes():
                raise
            return first
        return image


def _convert_to_rgb_array(image: Image.Image, orientation: int) -> np.ndarray:
    """Convert in strips, because Pillow makes two extra copies of an image that it passes to NumPy."""
    if image.mode == "P":  # Pillow warns if a palette with transparency is converted directly to RGB
        image = image.convert("RGBA")
    if orientation in EXIF_TRANSPOSES:
        image = image.transpose(EXIF_TRANSPOSES[orientation])
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, ROWS_PER_STRIP):
        strip = image.crop((0, top, image.width, min(top + ROWS_PER_STRIP, image.height)))
        rgb[top : top + ROWS_PER_STRIP] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return rgb


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except BrokenFileError:
        raise
    except MemoryError as error:
        raise BrokenFileError("does not fit in the available memory; split it into tiles") from error
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        # rasterio's message for a failed read only refers to its cause.
        cause = error.__cause__ or error
        raise BrokenFileError(f"cannot be decoded as an image ({cause}); replace or remove it") from error
