"""The default value range of a raster deeper than 8 bits: its minimum and maximum without outliers."""

import math

import numpy as np

# Up to this fraction of the values, at either end, are outliers if they are this many times the signal level
# beyond the others: a saturated patch, a defective line, an undeclared fill value.
DISTANT_FRACTION, DISTANT_MARGIN = 0.02, 4
# Fewer values than a small object has are outliers if they widen the range by more than this fraction.
ISOLATED_FRACTION, ISOLATED_MARGIN = 0.0001, 0.1
MIN_OUTLIER_PIXELS = 4


def compute_robust_range(values: np.ndarray, band_count: int) -> tuple[float, float]:
    """Return the minimum and maximum of `values` without outliers, or (0, 0) if there are no values.

    Unlike a percentile stretch, this does not clip small bright objects on a uniform background.

    Args:
        values: (N,) finite values of all bands.
        band_count: The number of values per pixel.
    """
    if not values.size:
        return 0, 0
    values, min_count = np.sort(values), MIN_OUTLIER_PIXELS * band_count
    low, high = _find_bulk_range(values, DISTANT_FRACTION, min_count)
    values = _select_range(values, low, high, DISTANT_MARGIN * max(high - low, abs(high)))
    low, high = _find_bulk_range(values, ISOLATED_FRACTION, min_count)
    values = _select_range(values, low, high, ISOLATED_MARGIN * (high - low))
    return float(values[0]), float(values[-1])


def _find_bulk_range(values: np.ndarray, fraction: float, min_count: int) -> tuple[float, float]:
    """Return the range of the sorted `values` without `fraction` of them, or `min_count`, at each end."""

    def trim(values: np.ndarray) -> tuple[float, float]:
        count = min(max(math.floor(fraction * len(values)), min_count), len(values) // 4)
        return float(values[count]), float(values[-1 - count])

    low, high = trim(values)
    if low == high and (foreground := values[values != low]).size:  # a constant background has no range
        foreground_low, foreground_high = trim(foreground)
        return min(low, foreground_low), max(high, foreground_high)
    return low, high


def _select_range(values: np.ndarray, low: float, high: float, margin: float) -> np.ndarray:
    # float64 bounds, because a margin may overflow float32.
    return values[(values >= np.float64(low - margin)) & (values <= np.float64(high + margin))]
