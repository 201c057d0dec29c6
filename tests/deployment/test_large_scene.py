"""A 10,000 px scene of real images: the peak memory of the command, and its recall."""

import subprocess
import sys
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import rasterio
from PIL import Image
from rasterio.transform import Affine

from rsablate import Predictor
from rsablate.data.dataset import load_dataset
from rsablate.data.images import read_image
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.settings import DataSettings
from rsablate.data.views import PAD_VALUE
from rsablate.evaluation.matching import match_predictions

pytestmark = pytest.mark.slow

SIDE = 10_000
# Linux's ru_maxrss would start from the peak of the test's own process, which holds the scene.
MEASURED_COMMAND = """
import pathlib, psutil, sys
from rsablate import predict
predict.main(sys.argv[1:])
if sys.platform == "win32":
    print(psutil.Process().memory_info().peak_wset)
else:
    print(1024 * int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]))
"""


def build_mosaic(root, names):
    """Return a mosaic of the images, and the offset of each."""
    scene, offsets = np.full((SIDE, SIDE, 3), PAD_VALUE, np.uint8), []
    x = y = bottom = 0
    for name in cycle(names):
        image = read_image(root / name)
        height, width = image.shape[:2]
        if x + width > SIDE:
            x, y = 0, bottom
        if y + height > SIDE:
            break
        scene[y : y + height, x : x + width] = image
        offsets.append((name, x, y))
        x, bottom = x + width, max(bottom, y + height)
    return scene, pd.DataFrame(offsets, columns=["image", "x", "y"])


def translate_to_scene(boxes, offsets, name):
    translated = boxes.astype({"image": str}).merge(offsets, on="image")
    translated[BOX_COLUMNS] += translated[["x", "y", "x", "y"]].to_numpy()
    return translated.drop(columns=["x", "y"]).assign(image=name)


@pytest.mark.skipif(sys.platform == "darwin", reason="reads peak memory as Linux and Windows give it")
@pytest.mark.parametrize("name", ["scene.tif", "scene.png"])
def test_large_scene_has_bounded_memory_and_recall_loss(get_nwpu_run, shared_data, tmp_path, name):
    run, root = get_nwpu_run(epochs=30), shared_data / "nwpu-640"
    ground_truth = load_dataset(DataSettings(kind="yolo", root=root)).get_ground_truth("val")
    scene, offsets = build_mosaic(root, sorted(set(ground_truth["image"])))
    if name.endswith(".tif"):
        georeference = {"crs": "EPSG:32650", "transform": Affine(0.5, 0, 440_000, 0, -0.5, 4_430_000)}
        with rasterio.open(
            tmp_path / name, "w", "GTiff", SIDE, SIDE, 3, dtype="uint8", **georeference
        ) as file:
            file.write(scene.transpose(2, 0, 1))
    else:
        Image.fromarray(scene).save(tmp_path / name, compress_level=0)
    del scene

    argv = [f"run={run}", f"source={tmp_path / name}", f"out={tmp_path}", "device=cpu"]
    process = subprocess.run([sys.executable, "-c", MEASURED_COMMAND, *argv], capture_output=True, check=True)
    peak = int(process.stdout.split()[-1])

    per_image = Predictor(run, device="cpu")(root / "images/val")
    per_image = translate_to_scene(per_image.assign(image="images/val/" + per_image["image"]), offsets, name)
    ground_truth = translate_to_scene(ground_truth, offsets, name)
    image_matches, scene_matches = (
        match_predictions(detections, ground_truth, 0)
        for detections in (per_image, pd.read_csv(tmp_path / f"{name}.boxes.csv"))
    )
    recalls = [len(matches.true_positives) / len(ground_truth) for matches in (image_matches, scene_matches)]
    print(
        f"{name}: {len(offsets)} images, {len(ground_truth)} objects, peak {peak / 1e9:.2f} GB; "
        f"recall {recalls[0]:.4f} per image and {recalls[1]:.4f} in the scene; "
        f"false positives {len(image_matches.false_positives)} and {len(scene_matches.false_positives)}"
    )
    assert peak < 2e9
    assert recalls[0] > 0.3  # otherwise the next assertion is vacuous
    assert recalls[1] >= recalls[0] - 0.03
