import re

from docs.generate_config_reference import PAGE_PATH, read_keys, render_page


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings."""
    headings = re.findall(r"^#+ (.+)", page.prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve(page, get_page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.prose):
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        if not target.exists() or (anchor and anchor not in list_anchors(get_page(target))):
            broken.append(link)
    assert broken == []


def test_commands_are_found_in_every_form(get_page, tmp_path):
    (tmp_path / "page.md").write_text(
        "`rsablate audit quick=true`, `rsablate train ...` and `rsablate.conf`.\n"
        '```bash\npython -m rsablate.train -m \\\n  "seed=range(2)"  # two\npip install rsablate\n```\n'
    )
    assert get_page(tmp_path / "page.md").commands == [
        ("train", ("-m", "seed=range(2)")),
        ("audit", ("quick=true",)),
    ]


def test_config_reference_is_up_to_date():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert page == render_page(page), "Run python docs/generate_config_reference.py"


def test_config_reference_reads_defaults_and_comments(tmp_path):
    (tmp_path / "option.yaml").write_text(
        "# @package _global_\n# The option.\n_target_: a.B\nsize: [1, 2]  # trailing\n"
        "# Leading,\n# on two lines.\nnested:\n  name: '#a'\n  rate: 1.0e-4  # inner\n"
    )
    assert read_keys(tmp_path / "option.yaml", "group.") == [
        ("size", "[1, 2]", "trailing"),
        ("nested", "", "Leading, on two lines."),
        ("nested.name", "'#a'", ""),
        ("nested.rate", "1.0e-4", "inner"),
    ]
