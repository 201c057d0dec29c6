import sys

import pytest

from rsablate.errors import make_missing_extra_error


@pytest.mark.parametrize(("extra", "package"), [("export", "onnxruntime"), ("ray", "ray")])
def test_extra_without_build_names_python_version_to_use(monkeypatch, extra, package):
    monkeypatch.setattr(sys, "version_info", (3, 15, 1))
    message = str(make_missing_extra_error("feature", extra))
    assert f"needs {package}, which has no build for Python 3.15. Use Python 3.14" in message


@pytest.mark.parametrize(("extra", "version"), [("export", (3, 14, 8)), ("slurm", (3, 15, 1))])
def test_installable_extra_names_only_install_command(monkeypatch, extra, version):
    monkeypatch.setattr(sys, "version_info", version)
    message = str(make_missing_extra_error("feature", extra))
    assert f'pip install ".[{extra}]"' in message
    assert "Python" not in message
