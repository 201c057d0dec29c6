"""DIOR (Li, Wan, Cheng et al., 2020): 23,463 images, 192,472 boxes, 20 classes; non-commercial use only."""

from rsablate.data.readers import voc
from rsablate.data.readers.listing import Listing
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "DIOR is at https://gcheng-nwpu.github.io/#Datasets. Extract into one directory: Annotations/, "
    "ImageSets/Main/, and JPEGImages/ or JPEGImages-trainval/ and JPEGImages-test/."
)
CLASS_NAMES = (
    "airplane",
    "airport",
    "baseballfield",
    "basketballcourt",
    "bridge",
    "chimney",
    "dam",
    "Expressway-Service-area",
    "Expressway-toll-station",
    "golffield",
    "groundtrackfield",
    "harbor",
    "overpass",
    "ship",
    "stadium",
    "storagetank",
    "tenniscourt",
    "trainstation",
    "vehicle",
    "windmill",
)


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the axis-aligned Pascal VOC labels, with the release's class order."""
    return read_paired_listing(tree, voc.list_label_files(tree, settings), voc.parse_label_file, CLASS_NAMES)
