"""TIFF and 16-bit PNG files, read by GDAL through rasterio, which is imported when a file is opened."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from rsablate.data.problems import BrokenFileError
from rsablate.data.stretch import compute_robust_range

MAX_PAGES = 1000
PIXELS_PER_READ = 2**23
PIXELS_PER_FLOAT_STRIP = 2**19
# The value range of a larger raster is computed from a regular grid of at most this many pixels.
MAX_SAMPLED_PIXELS = 2**22
# GDAL opens these sidecar files with any driver, including those that refer to other files and to URLs.
RASTER_SIDECAR_SUFFIXES = (".msk", ".MSK", ".ovr", ".OVR")

# `warnings.catch_warnings` is not thread-safe.
_WARNING_FILTER_LOCK = Lock()


class RasterLayout(NamedTuple):
    """What determines the conversion of a raster to RGB. Bands are numbered from 1."""

    width: int
    height: int
    dtype: str
    band_count: int
    color_bands: list[int]
    page_count: int
    has_bands_in_pages: bool  # each page holds one band
    palette: np.ndarray | None  # (V, 3) uint8 RGB of each value of the only color band
    mask: str | None  # the source of the mask, such as "nodata 0" or "alpha band"
    is_georeferenced: bool

    @property
    def is_deep(self) -> bool:
        """Whether the values are scaled to 8 bits."""
        return self.dtype != "uint8" and self.palette is None


@contextmanager
def open_raster(path: Path, page: int = 1) -> Iterator[Any]:
    """Open one page of a TIFF or PNG file as a rasterio dataset. GDAL's errors are raised as `OSError`."""
    import rasterio
    from rasterio._err import CPLE_BaseError  # GDAL's errors have no public base class

    with path.open("rb") as file:
        driver = "PNG" if file.read(4) == b"\x89PNG" else "GTiff"
    name = str(path.absolute())
    # Without a directory listing, GDAL probes each sidecar file by name, which is faster among many images.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        try:
            with _WARNING_FILTER_LOCK, warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                for suffix in RASTER_SIDECAR_SUFFIXES:
                    if Path(name + suffix).exists():
                        rasterio.open(name + suffix, driver="GTiff").close()
                # Without an explicit driver, GDAL also opens text files that refer to other files and URLs.
                raster = rasterio.open(name if page == 1 else f"GTIFF_DIR:{page}:{name}", driver=driver)
            with raster:
                if raster.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
                    raise BrokenFileError(
                        "refers to another file as OVERVIEW_FILE; remove that metadata item"
                    )
                yield raster
        except CPLE_BaseError as error:
            raise OSError(str(error)) from error


def read_layout(path: Path) -> RasterLayout:
    """Read the layout of the raster at `path`, without its pixels."""
    with open_raster(path) as raster:
        dtype = raster.dtypes[0]
        if "complex" in dtype:
            raise BrokenFileError(f"has the dtype {dtype}; save the amplitude instead")
        page_shapes = [
            re.sub(r"^Page \d+ ", "", description)
            for key, description in raster.tags(ns="SUBDATASETS").items()
            if key.endswith("_DESC")
        ]
        if len(page_shapes) > MAX_PAGES:
            raise BrokenFileError(f"has over {MAX_PAGES:,} pages; save the bands that you need")
        palette = _read_palette(raster)
        has_bands_in_pages = raster.count == 1 and palette is None and len(set(page_shapes)) == 1
        band_count = len(page_shapes) if has_bands_in_pages else raster.count
        colors = [interpretation.name for interpretation in raster.colorinterp]
        if {"red", "green", "blue"} <= set(colors):
            color_bands = [colors.index(color) + 1 for color in ("red", "green", "blue")]
        else:
            color_bands = [1, 2, 3] if band_count >= 3 and palette is None else [1]
        return RasterLayout(
            width=raster.width,
            height=raster.height,
            dtype=dtype,
            band_count=band_count,
            color_bands=color_bands,
            page_count=max(1, len(page_shapes)),
            has_bands_in_pages=has_bands_in_pages,
            palette=palette,
            mask=_describe_mask(raster, palette),
            is_georeferenced=bool(raster.crs or raster.gcps[0] or not raster.transform.is_identity),
        )


def check_bands(bands: Sequence[int], band_count: int) -> None:
    """Raise `BrokenFileError` unless an image with `band_count` bands has all of `bands`."""
    if max(bands) > band_count:
        raise BrokenFileError(f"has no band {max(bands)}, only {band_count}; change data.bands")


class RasterRows:
    """A raster on disk that is sliced by row like an (H, W, 3) uint8 array: `rows[top:bottom]`.

    The arguments are those of `images.read_image`. All bands share one scale, which preserves colors.
    Masked pixels are black.
    """

    def __init__(self, path: Path, bands: Sequence[int] | None, value_range: Sequence[float] | None) -> None:
        self.path, self.layout = path, read_layout(path)
        layout = self.layout
        self.shape = (layout.height, layout.width, 3)
        self.bands, self.palette = list(bands or layout.color_bands), layout.palette
        if layout.palette is not None:  # `bands` selects among the palette's red, green and blue
            check_bands(bands or [1], 3)
            self.bands, self.palette = [1], layout.palette[:, np.resize(bands or [1, 2, 3], 3) - 1]
        check_bands(self.bands, layout.band_count)
        self.value_range = (value_range or self._compute_range()) if layout.is_deep else None

    def __getitem__(self, rows: slice) -> np.ndarray:
        top, bottom, _ = rows.indices(self.shape[0])
        rgb = np.empty((bottom - top, *self.shape[1:]), np.uint8)
        for start, values, is_valid in self._iterate_strips(top, bottom):
            strip = rgb[start - top : start - top + values.shape[1]]
            if self.value_range:
                low, high = self.value_range
                with np.errstate(over="ignore"):
                    scaled = (values.astype(np.float32) - low) * (255 / (high - low or 1))
                strip[:] = np.where(is_valid, scaled, 0).clip(0, 255).round().transpose(1, 2, 0)
                continue
            strip[:] = values.transpose(1, 2, 0) if self.palette is None else self.palette[values[0]]
            if self.layout.mask:
                # In 8 bits the nodata value is also a valid intensity, so every band must have it.
                strip[~is_valid.any(axis=0)] = 0
        return rgb

    def _compute_range(self) -> tuple[float, float]:
        height, width, _ = self.shape
        step = math.ceil(math.sqrt(height * width / MAX_SAMPLED_PIXELS))
        samples = []
        for start, values, is_valid in self._iterate_strips(0, height):
            grid = np.s_[:, -start % step :: step, ::step]
            with np.errstate(over="ignore"):
                sample = values[grid][is_valid[grid]].astype(np.float32)
            samples.append(sample[np.isfinite(sample)])
        return compute_robust_range(np.concatenate(samples), len(self.bands))

    def _iterate_strips(self, top: int, bottom: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each strip's first row index, its (bands, rows, W) values, and which of them are valid."""
        width = self.shape[1]
        block_height, strip_height = PIXELS_PER_READ // width, PIXELS_PER_FLOAT_STRIP // width
        for block_top in range(top, bottom, block_height):
            values, is_valid = self._read_block(block_top, min(block_top + block_height, bottom))
            for offset in range(0, values.shape[1], strip_height):
                rows = np.s_[:, offset : offset + strip_height]
                yield block_top + offset, values[rows], is_valid[rows]

    def _read_block(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray]:
        layout, window = self.layout, ((top, bottom), (0, self.shape[1]))
        pages = [(band, [1]) for band in self.bands] if layout.has_bands_in_pages else [(1, self.bands)]
        # An alpha band that data.bands selects is data. GDAL gives that tag to a near-infrared band too.
        is_masked = layout.mask and not (layout.mask == "alpha band" and layout.band_count in self.bands)
        blocks, masks = [], []
        for page, bands in pages:
            # Closing the file frees GDAL's block cache, which would otherwise grow to 5% of the RAM.
            with open_raster(self.path, page) as raster:
                if raster.dtypes[0] != layout.dtype:
                    raise BrokenFileError(
                        f"has {layout.dtype} on page 1 and {raster.dtypes[0]} on page {page}"
                    )
                blocks.append(raster.read(bands, window=window))
                if is_masked:
                    masks.append(raster.read_masks(bands, window=window))
        values = np.concatenate(blocks)
        is_valid = np.isfinite(values)
        if masks:
            is_valid &= np.concatenate(masks) > 0
        return values, is_valid


def _read_palette(raster: Any) -> np.ndarray | None:
    """Return the color of each value. GDAL also gives inverted and 1-bit grayscale a palette."""
    dtype = raster.dtypes[0]
    is_inverted = dtype == "uint8" and raster.get_tag_item("MINISWHITE", "IMAGE_STRUCTURE")
    if is_inverted or raster.colorinterp[0].name == "palette":
        colors = raster.colormap(1)
        palette = np.zeros((np.iinfo(dtype).max + 1, 3), np.uint8)
        palette[list(colors)] = [color[:3] for color in colors.values()]
        return palette
    bit_depth = int(raster.get_tag_item("NBITS", "IMAGE_STRUCTURE", bidx=1) or 8)
    if dtype == "uint8" and raster.count == 1 and bit_depth < 8:
        return np.linspace(0, 255, 2**bit_depth).round().astype(np.uint8).repeat(3).reshape(-1, 3)
    return None


def _describe_mask(raster: Any, palette: np.ndarray | None) -> str | None:
    """Return the source of the raster's mask, or None if it has none that changes a pixel."""
    flags = {flag.name for flag in raster.mask_flag_enums[0]}
    is_8_bit = raster.dtypes[0] == "uint8"
    if "alpha" in flags:
        # GDAL tags the fourth 8-bit band as alpha by default, although it is usually near infrared.
        return None if is_8_bit else "alpha band"
    if "nodata" in flags:
        is_black = is_8_bit and palette is None and raster.nodata == 0
        return None if is_black else f"nodata {raster.nodata}"
    return None if "all_valid" in flags else "mask band"
