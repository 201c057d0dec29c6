"""HRSID (Wei, Zeng et al., 2020): 5,604 SAR tiles, 16,951 ships, in COCO format."""

from rsablate.data.readers import coco
from rsablate.data.readers.listing import Listing
from rsablate.data.readers.pairing import group_files
from rsablate.data.readers.tree import FileTree, get_stem
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

LAYOUT_HINT = (
    "HRSID is at https://github.com/chaozhong2010/HRSID. Expected its images, annotations/train2017.json, "
    "annotations/test2017.json and optionally inshore_offshore/."
)


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the COCO files of one of the two releases, which hold the same tiles as JPEG and as PNG."""
    listing = coco.read_listing(tree, settings)
    for images in group_files(sorted({entry.image for entry in listing.entries}), get_stem).values():
        if not all(tree.have_same_content(images[0], image) for image in images[1:]):
            raise UserError(
                f"{tree.root} has one tile twice: {' and '.join(images)}. "
                "Set data.root to the directory of one release."
            )
    return listing
