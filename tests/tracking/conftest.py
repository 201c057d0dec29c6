"""The real W&B client, resident from the network: every address it knows leads to a server on loopback."""

import gzip
import json
import os
import re
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

BLOCK, HEADER = 32768, 7


class Handler(BaseHTTPRequestHandler):
    """Answers as much of W&B's protocol as a run and a dashboard need."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:size]
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = json.loads(body) if self.command == "POST" and body.startswith(b"{") else {}
        operation = re.match(r"\s*(?:query|mutation) (\w+)", request.get("query", ""))
        self.server.requests.append((operation[1] if operation else self.path, request))
        if self.server.state == "unresponsive":
            self.server.closing.wait()
            return
        reply = json.dumps({"data": self.data(request.get("variables") or {}, request.get("query", ""))})
        self.send_response(401 if self.server.state == "unauthorized" else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST = do_PUT = answer

    @staticmethod
    def data(variables, query):
        project = {"id": "1", "name": "rsablate", "entity": {"id": "1", "name": "lab"}}
        replies = {
            "viewer": {"id": "1", "entity": "lab", "username": "user", "flags": "{}", "teams": {"edges": []}},
            "upsertBucket": {"bucket": {"id": "1", "name": variables.get("name"), "project": project}},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            "upsertView": {"view": {"id": "1", "name": variables.get("name")}},
        }
        return {key: reply for key, reply in replies.items() if key in query}

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """`state` is "up", "unresponsive" or "unauthorized"; `requests` lists (operation or path, JSON body)."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.state, server.requests, server.closing = "up", [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("WANDB_BASE_URL", url)
    monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", url)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_DOCKER", "")  # otherwise the client queries Kubernetes' API inside a pod
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    wandb = pytest.importorskip("wandb")
    yield server
    server.closing.set()
    wandb.teardown()
    server.shutdown()
    server.server_close()


@pytest.fixture
def logged_in(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)


@pytest.fixture
def logger_settings():
    defaults = yaml.safe_load((files("rsablate.conf") / "logger" / "wandb.yaml").read_bytes())
    return lambda **changes: defaults | changes


@dataclass
class LoggedRun:
    files: Path
    id: str = ""
    name: str = ""
    group: str = ""
    job_type: str = ""
    host: str = ""
    is_resumable: bool = False
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    kinds: set = field(default_factory=set)


def read_payloads(content):
    """The records of a LevelDB log, which is the format of a .wandb file."""
    position, payload = HEADER, b""
    while position + HEADER <= len(content):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, part = struct.unpack_from("<IHB", content, position)
        payload += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if part in (1, 4):  # a whole record, or the last part of one
            yield payload
            payload = b""


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    run = LoggedRun(path.parent / "files")
    for record in map(Record.FromString, read_payloads(path.read_bytes())):
        run.kinds.add(kind := record.WhichOneof("record_type"))
        if kind == "run":
            run.id, run.name = record.run.run_id, record.run.display_name
            run.group, run.job_type = record.run.run_group, record.run.job_type
            run.host, run.is_resumable = record.run.host, record.run.resume
            run.config |= decode_items(record.run.config.update)
        elif kind == "history":
            run.history.append(decode_items(record.history.item))
        elif kind == "summary":
            run.summary |= decode_items(record.summary.update)
        elif kind == "exit":
            run.exit_code = record.exit.exit_code
    return run


@pytest.fixture
def offline_runs():
    """What the offline runs under a directory hold, read back from W&B's own files, oldest first."""

    def read(run_directory):
        paths = sorted(run_directory.rglob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
        return [read_run(path) for path in paths]

    return read
