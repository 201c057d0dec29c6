"""Detections as GeoJSON (RFC 7946): counterclockwise polygons in WGS 84, cut at the antimeridian."""

import json
import logging
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsablate.data.rasters import open_raster
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.deployment.outputs import round_detections

log = logging.getLogger(__name__)

DEGREE_DECIMALS = 8  # about 1 mm
RING_INDICES = [[0, 1], [0, 3], [2, 3], [2, 1], [0, 1]]  # from xyxy to a closed ring of five points


def format_geojson(raster_path: Path, detections: pd.DataFrame) -> str | None:
    """Return the `detections` of a raster as a FeatureCollection, or None if it has no map projection."""
    rings = _project_to_wgs84(raster_path, detections[BOX_COLUMNS].to_numpy(np.float64)[:, RING_INDICES])
    if rings is None:
        return None
    features = [
        {"type": "Feature", "properties": row, "geometry": _create_geometry(ring)}
        for row, ring in zip(round_detections(detections).to_dict("records"), rings, strict=True)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}, ensure_ascii=False)


def _project_to_wgs84(raster_path: Path, rings: np.ndarray) -> np.ndarray | None:
    """Convert rings (N, 5, 2) in pixels to counterclockwise rings in degrees; None without a projection.

    The longitudes of a ring are continuous. The lowest is in [-180, 180), so the others may exceed 180.
    """
    from rasterio import transform, warp

    with open_raster(raster_path) as raster:
        control_points, control_crs = raster.gcps
        crs, mapping = (control_crs, control_points) if control_points else (raster.crs, raster.transform)
        has_mapping = bool(control_points) or not raster.transform.is_identity
        if not (has_mapping and crs and (crs.is_geographic or crs.is_projected)):
            if has_mapping or raster.rpcs:
                log.warning("No GeoJSON for %s: it has no map projection. gdalwarp can add one.", raster_path)
            return None
    if not len(rings):
        return rings
    if crs.is_geographic:  # a polynomial cannot fit control points whose longitudes jump by 360 degrees
        for point in control_points:
            point.x = _unwrap_longitudes(point.x, control_points[0].x)
    columns, rows = rings.reshape(-1, 2).T
    try:
        x, y = transform.xy(mapping, rows, columns, offset="ul")
        degrees = np.column_stack(warp.transform(crs, "EPSG:4326", x, y)).reshape(rings.shape)
    except Exception as error:  # GDAL's errors have no public base class
        raise OSError(f"its coordinates cannot be converted to longitude and latitude ({error})") from error
    if not np.isfinite(degrees).all():
        raise OSError("its coordinates are outside the domain of its map projection")
    longitudes = _unwrap_longitudes(degrees[..., 0], degrees[:, :1, 0]).round(DEGREE_DECIMALS)
    degrees[..., 0] = longitudes - 360 * np.floor((longitudes.min(axis=1, keepdims=True) + 180) / 360)
    edge, diagonal = (degrees[:, corner] - degrees[:, 0] for corner in (1, 2))
    is_clockwise = edge[:, 0] * diagonal[:, 1] < edge[:, 1] * diagonal[:, 0]
    degrees[is_clockwise] = degrees[is_clockwise, ::-1]
    return degrees.round(DEGREE_DECIMALS)


def _unwrap_longitudes(longitudes: Any, reference: Any) -> Any:
    """Return the equivalent `longitudes` that are within 180 degrees of `reference`."""
    return longitudes - 360 * np.round((longitudes - reference) / 360)


def _create_geometry(ring: np.ndarray) -> dict[str, Any]:
    if ring[:, 0].max() <= 180:
        return {"type": "Polygon", "coordinates": [ring.tolist()]}
    parts = [_clip_at_antimeridian(ring, -1), _clip_at_antimeridian(ring, 1) - [360, 0]]
    return {"type": "MultiPolygon", "coordinates": [[part.round(DEGREE_DECIMALS).tolist()] for part in parts]}


def _clip_at_antimeridian(ring: np.ndarray, side: int) -> np.ndarray:
    """Return the part of a closed convex `ring` (P, 2) west (`side` -1) or east (1) of longitude 180."""
    points = []
    for start, end in pairwise(ring):
        start_distance, end_distance = side * (start[0] - 180), side * (end[0] - 180)
        if start_distance >= 0:
            points.append(start)
        if start_distance * end_distance < 0:
            points.append(start + (end - start) * start_distance / (start_distance - end_distance))
    return np.array([*points, points[0]])
