"""Detect a dataset's format from the content of a sample of its label files."""

import re
from pathlib import Path

from rsablate.data.readers.tree import FileTree, get_stem, normalize_path
from rsablate.errors import UserError

SAMPLE_SIZE = 200
SAMPLE_BYTES = 2**16
NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"
# By suffix, the pattern that the start of a label file of each `data=` option contains.
SIGNATURES = {
    ".xml": {"voc": r"<(\w+:)?annotation[\s>]", "hrsc": "<HRSC_Image"},
    ".txt": {
        "yolo": rf"^\s*\d+(\.0*)?([ \t]+{NUMBER}){{4,}}\s*$",
        "dota": rf"^\s*({NUMBER}[ \t]+){{8}}[^\W\d]",
        "nwpu": r"^\s*\([^()]+\)\s*,\s*\([^()]+\)\s*,",
        "visdrone": r"^\s*(-?\d+\s*,\s*){7}-?\d+,?\s*$",
        "rsod": rf"^\S+\.jpg\s+\w+([ \t]+{NUMBER}){{4}}\s*$",
    },
    ".json": {"coco": r'"(images|annotations)"\s*:\s*\[\s*\{'},
}
# Releases in a general format, by the path of a label file.
RELEASE_PATTERNS = {"ssdd": r"(box|pseg)_ssdd/(voc|coco)_style/", "aitod": r"/aitod[^/]*\.json$"}


def detect_format(root: Path) -> str:
    """Return the `data=` option that reads the dataset in the directory `root`.

    Raises:
        UserError: If `root` has labels in no known format, or in several.
    """
    root = Path(root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a directory.")
    tree = FileTree(root)
    examples = find_formats(tree)
    for kind, pattern in RELEASE_PATTERNS.items():
        if any(re.search(pattern, f"{root.name}/{file}", re.IGNORECASE) for file in examples.values()):
            return kind
    if "rsod" in examples:  # the release has both XML and text labels
        examples.pop("voc", None)
    if not examples:
        options = ", ".join(f"data={kind}" for signatures in SIGNATURES.values() for kind in signatures)
        raise UserError(f"data.root={root} has no labelled image in a known format: {options}.")
    if len(examples) > 1:
        options = " or ".join(f"data={kind} (for {file})" for kind, file in examples.items())
        raise UserError(f"data.root={root} has labels in several formats. Add {options}.")
    return next(iter(examples))


def find_formats(tree: FileTree) -> dict[str, str]:
    """Return one label file of each format that a sample of the files in `tree` has, by format."""
    examples: dict[str, str] = {}
    image_stems = {normalize_path(get_stem(image)) for image in tree.list_images()}
    for suffix, signatures in SIGNATURES.items():
        files = tree.list_files(suffix)
        if suffix != ".json":
            files = [file for file in files if normalize_path(get_stem(file)) in image_stems]
        for file in files[:: len(files) // SAMPLE_SIZE + 1]:
            try:
                with (tree.root / file).open(encoding="utf-8-sig", errors="replace") as stream:
                    text = stream.read(SAMPLE_BYTES)
            except OSError:  # the format's reader reports the file
                continue
            for kind, pattern in signatures.items():
                if re.search(pattern, text, re.MULTILINE | re.IGNORECASE):
                    examples.setdefault(kind, file)
    return examples
