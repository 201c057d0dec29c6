"""Pascal VOC XML, one file per image, and its extensions for rotated boxes and polygons."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lxml import etree

from rsablate.data.problems import MAX_LABEL_BYTES, BrokenFileError, check_file_size
from rsablate.data.readers.listing import (
    Box,
    Listing,
    ParsedLabels,
    compute_enclosing_box,
    enclose_rotated_box,
    parse_declared_size,
    parse_flag,
    parse_numbers,
    rotate_box,
)
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree, filter_by_label_directory, get_directory
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "Expected images and Pascal VOC .xml files of the same names, such as JPEGImages/ and Annotations/, with "
    "the split, if any, in ImageSets/Main/ or in train, val and test directories."
)
# In order of precedence: the tags of a box, and the function that converts their values to xyxy.
BoxEncodings = Mapping[tuple[str, ...], Callable[[Sequence[float]], list[float]]]
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
DIOR_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
BOX_ENCODINGS: BoxEncodings = {
    CORNER_TAGS: list,
    tuple(f"{axis}{index}" for index in range(4) for axis in "xy"): compute_enclosing_box,
    tuple(f"{axis}_{corner}" for corner in DIOR_CORNERS for axis in "xy"): compute_enclosing_box,
    ("cx", "cy", "w", "h", "angle"): enclose_rotated_box,  # roLabelImg, in radians
}
SHAPE_TAGS = ("bndbox", "rotated_bndbox", "robndbox", "polygon", "segm")
IGNORE_TAGS = ("ignore", "iscrowd")
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the XML file of each image in `tree`."""
    return read_paired_listing(tree, list_label_files(tree, settings), parse_label_file)


def list_label_files(tree: FileTree, settings: DataSettings) -> list[str]:
    """Return the XML files, except GDAL's sidecars. DIOR's upright labels supersede its oriented ones."""
    files = [file for file in tree.list_files(".xml") if not file.lower().endswith(".aux.xml")]
    if settings.label_folder:
        return filter_by_label_directory(files, settings.label_folder)
    return [file for file in files if "oriented bounding" not in get_directory(file).lower()] or files


def parse_label_file(path: Path) -> ParsedLabels:
    """Parse one XML file. An empty file has no boxes."""
    root = read_xml(path, "annotation", "Pascal VOC")
    if root is None:
        return [], None
    boxes = [_parse_box(element) for element in root.iter("object")]
    size = {child.tag: child.text for element in root.iterchildren("size") for child in element}
    return boxes, parse_declared_size(size.get("width"), size.get("height"))


def read_xml(path: Path, root_tag: str, format_name: str) -> Any:
    """Return the root element of an XML file, without namespaces, or None if the file is empty."""
    check_file_size(path, MAX_LABEL_BYTES)
    content = path.read_bytes()
    if not content.strip():
        return None
    try:
        root = etree.fromstring(content, _PARSER)
    except etree.XMLSyntaxError as error:
        raise BrokenFileError(f"is not well-formed XML ({error.msg})", error.lineno) from error
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise BrokenFileError("declares XML entities, which are never expanded; replace them with their text")
    if etree.QName(root).localname.lower() != root_tag.lower():
        raise BrokenFileError(
            f"is not {format_name}: its root element is <{root.tag}>, not <{root_tag}>", root.sourceline
        )
    if root.nsmap:
        for element in root.iter(etree.Element):
            element.tag = etree.QName(element).localname
    return root


def get_child_texts(element: Any) -> dict[str, str]:
    """Return the stripped text of each child of `element` that has text, by tag."""
    return {child.tag: text for child in element if (text := (child.text or "").strip())}


def decode_box(fields: Mapping[str, str], encodings: BoxEncodings, line_number: int) -> list[float] | None:
    """Return the xyxy box of the first of `encodings` whose tags are all in `fields`, or None."""
    for tags, convert in encodings.items():
        if all(map(fields.__contains__, tags)):
            return convert(parse_numbers(map(fields.__getitem__, tags), line_number))
    return None


def _parse_box(element: Any) -> Box:
    line_number = element.sourceline
    children = {child.tag: child for child in element}
    fields = get_child_texts(element)
    if "attributes" in children:  # CVAT
        fields = {
            attribute.findtext("name", "").strip().lower(): attribute.findtext("value", "").strip()
            for attribute in children["attributes"]
        } | fields
    if "name" not in fields:
        raise BrokenFileError("an <object> has no <name>", line_number)
    shapes = (_decode_shape(children[tag], line_number) for tag in SHAPE_TAGS if tag in children)
    corners = next(filter(None, shapes), None)
    if corners is None:
        present_tags = get_child_texts(children.get("bndbox", ()))
        missing_tag = next(tag for tag in CORNER_TAGS if tag not in present_tags)
        raise BrokenFileError(f"an <object> has no <bndbox> with a <{missing_tag}>", line_number)
    if fields.get("rotation"):
        corners = rotate_box(corners, math.radians(*parse_numbers([fields["rotation"]], line_number)))
    difficult = parse_flag(fields.get("difficult"), line_number)
    crowd = any(parse_flag(fields[tag], line_number) for tag in IGNORE_TAGS if tag in fields)
    return [line_number, fields["name"], *corners, difficult, crowd]


def _decode_shape(shape: Any, line_number: int) -> list[float] | None:
    """Return the xyxy box around one element of `SHAPE_TAGS`, or None if it is incomplete."""
    fields = get_child_texts(shape)
    if corners := decode_box(fields, BOX_ENCODINGS, line_number):
        return corners
    # Vertices are <x1>, <y1>, <x2>, ..., or <point>x,y</point>.
    vertex_count = sum(tag[0] == "x" and tag[1:].isdecimal() for tag in fields)
    tokens = [fields.get(f"{axis}{index + 1}", "") for index in range(vertex_count) for axis in "xy"]
    tokens = tokens or [token for point in shape.iter("point") for token in (point.text or "").split(",")]
    if len(tokens) < 6 or len(tokens) % 2:
        return None
    return compute_enclosing_box(parse_numbers(tokens, line_number))
