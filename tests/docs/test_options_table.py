"""The generated table of options in docs/slots.md."""

import re

import pytest

from docs.generate_options_table import PAGE_PATH, render_page
from rsablate.config.help import CONFIG_ROOT
from rsablate.models.slots import SLOTS


def test_table_lists_every_option():
    listed = set(re.findall(r"^\| `(\w+=\w+)` \|", PAGE_PATH.read_text(encoding="utf-8"), re.MULTILINE))
    expected = {
        f"{group}={path.stem}"
        for group in SLOTS.keys() - {"model"}
        for path in (CONFIG_ROOT / group).glob("[!_]*.yaml")
        if path.stem != "model_default"
    }
    assert expected - listed == set(), "Run python docs/generate_options_table.py"


@pytest.mark.slow
def test_table_is_up_to_date():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert page == render_page(page), "Run python docs/generate_options_table.py"
