"""AI-TOD (Wang, Yang et al., 2021): 28,036 tiles, 700,621 tiny objects, 8 classes, in COCO format."""

from rsablate.data.readers.coco import read_listing

__all__ = ["LAYOUT_HINT", "read_listing"]

LAYOUT_HINT = (
    "AI-TOD is at https://github.com/jwwangchn/AI-TOD. Expected images/ and annotations/ with the train, "
    "val or trainval, and test .json files, after its toolkit has rebuilt the xView images."
)
