import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from rsablate.data.dataset import load_dataset
from rsablate.data.readers import nwpu
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

SETTINGS = DataSettings(kind="nwpu", download=True)


@pytest.fixture
def archive(tmp_path, factory, monkeypatch):
    """A five-image release, served on loopback instead of the real URL."""
    files = {f"NWPU VHR-10 dataset/positive image set/00{n}.jpg": None for n in range(5)}
    files |= {f"NWPU VHR-10 dataset/ground truth/00{n}.txt": "(1,1),(9,9),1" for n in range(5)}
    shutil.make_archive(str(tmp_path / "nwpu"), "zip", factory.write_files(tmp_path / "release", files))
    path = tmp_path / "nwpu.zip"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(nwpu, "ARCHIVE_URL", f"http://127.0.0.1:{server.server_port}/nwpu.zip")
        monkeypatch.setattr(nwpu, "ARCHIVE_CHECKSUM", f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}")
        yield path
        server.shutdown()


def test_archive_is_downloaded_once(archive):
    assert len(load_dataset(SETTINGS).boxes) == 5
    archive.unlink()
    assert len(load_dataset(SETTINGS).boxes) == 5


def test_wrong_checksum_and_missing_archive_are_rejected(archive):
    archive.write_bytes(archive.read_bytes() + b"x")
    with pytest.raises(UserError, match="MD5"):
        load_dataset(SETTINGS)
    archive.unlink()
    with pytest.raises(UserError, match=r"(?s)404.*data.root"):
        load_dataset(SETTINGS)


def test_interrupted_extraction_is_repeated(archive, tmp_path):
    downloads = tmp_path / "cache" / "downloads"
    partial_directory = shutil.copytree(tmp_path / "release", downloads / ".nwpu-vhr10.partial")
    shutil.copyfile(archive, downloads / "nwpu-vhr10.zip")
    truncated_file = "NWPU VHR-10 dataset/ground truth/004.txt"
    (partial_directory / truncated_file).write_text("")
    assert (nwpu.download_nwpu() / truncated_file).read_text() == "(1,1),(9,9),1"
    assert not list(downloads.glob("*.zip"))
