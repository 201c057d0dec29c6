import pytest

from rsablate.config.command_line import parse_command_line
from rsablate.studies.plan import make_plan
from rsablate.studies.request import build_request


@pytest.fixture
def compose_request():
    return lambda *argv: build_request(parse_command_line("train", argv))


@pytest.fixture
def compose_plan(compose_request):
    return lambda *argv: make_plan(compose_request(*argv))
