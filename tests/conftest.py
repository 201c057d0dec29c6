import logging
import os
import signal
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
# By default OpenMP threads spin, which makes a two-thread test 100 times slower beside another worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Tests, and the commands they start, never touch the user's cache."""
    os.environ["RSABLATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def enable_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def reset_logger():
    """A command sets the logger up for its process, which would change what pytest captures afterwards."""
    logger = logging.getLogger("rsablate")
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real datasets are not in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Twelve training and four validation scenes in YOLO layout. Copy the directory before changing it."""
    from rsablate.data.demo import write_scenes

    root = tmp_path_factory.mktemp("tiny")
    write_scenes(root, {"train": 12, "val": 4})
    return root


@pytest.fixture
def tiny_run(tiny_data, tmp_path):
    """Arguments for a run of about a second: a very narrow YOLOv8 on `tiny_data`, stored under `tmp_path`."""
    return [
        *("data=yolo", f"data.root={tiny_data}", "image_size=64", "batch_size=4", "epochs=2"),
        *("model.widths=[8,16,16,32,32]", "model.neck_widths=[16,32,32]", "model.depths=[1,1,1,1]"),
        *("device=cpu", "precision=fp32", "threads=1"),
        *(f"runs_dir={tmp_path / 'runs'}", f"reports_dir={tmp_path / 'reports'}"),
    ]
