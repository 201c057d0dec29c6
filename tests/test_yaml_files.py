"""`load_yaml`: ordinary YAML features, text that looks like another type, and limits."""

import time

import pytest

from rsablate.errors import UserError
from rsablate.yaml_files import load_yaml


def load_text(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "file.yaml"
    path.write_bytes(text.encode(encoding))
    return load_yaml(path, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_aliases_merge_keys_and_windows_encodings(tmp_path, encoding):
    text = (
        "---\r\na: &a {x: 1e-3, y: 船}\r\nb: &b\r\n  <<: [*a, {x: 5, z: 010}]\r\n  y: no\r\nc: {<<: *b}\r\n"
    )
    merged = {"x": 0.001, "y": False, "z": 10}
    assert load_text(tmp_path, text, encoding) == {"a": {"x": 0.001, "y": "船"}, "b": merged, "c": merged}


def test_keys_keep_their_text(tmp_path):
    labels = ["010", "8", "0.10", "0.1", "No", "false", "null", "2024-01-01", "1:30"]
    assert list(load_text(tmp_path, "".join(f"{label}: 1\n" for label in labels))) == labels


def test_values_keep_their_text_on_request(tmp_path):
    content = load_text(tmp_path, "a: &a {names: [010, 0.10, No, null], val: }\n<<: *a", as_text=True)
    assert (content["names"], content["val"]) == (["010", "0.10", "No", "null"], "")


def make_alias_chain(first, template, count):
    lines = [f"a{index + 1}: &a{index + 1} " + template.replace("@", f"*a{index}") for index in range(count)]
    return "\n".join([f"a0: &a0 {first}", *lines])


INVALID_FILES = {
    "duplicate": ("names:\n  1: ship\n  1: tank\n", "line 3.*duplicate key 1"),
    "aliases": (make_alias_chain("[x]", "[@,@,@,@,@,@,@,@,@]", 9), "50,000 values"),
    "merges": (make_alias_chain("{x: 1}", "{<<: [@,@,@,@,@,@]}", 12), "50,000 values"),
    "long aliases": (make_alias_chain("x" * 500_000, "[@,@,@,@,@,@,@,@,@]", 3), "50,000 values"),
    "deep aliases": (make_alias_chain("[x]", "[@]", 100), "32 levels"),
    "deep": ("[" * 400_000 + "]" * 400_000, "nesting"),
    "deep blocks": ("- " * 400_000, "32 levels"),
    "recursive": ("a: &a\n  x: *a\n", r"\*a is recursive"),
    "large": ("#" * 2_000_000, "1,000,000 bytes"),
    "object": ("a: !!python/object/apply:os.getcwd []", "constructor"),
    "wrong tag": ("a: !!bool text", "text"),
    "list as key": ("[a]: 1", "unhashable"),
    "tab": ("a:\n\tb: 1", "line 2"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_quickly_by_name(tmp_path, name):
    text, reason = INVALID_FILES[name]
    start = time.process_time()
    with pytest.raises(UserError, match=f"file.yaml.*{reason}"):
        load_text(tmp_path, text)
    assert time.process_time() - start < 1


def test_other_encoding_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_text(tmp_path, "a: 飞机", "gbk")
