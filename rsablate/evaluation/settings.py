"""The `evaluation` config keys and the evaluator's revision. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from rsablate.data.settings import DataSettings, Fraction

# Raise this only when the same weights, data and keys give other detections or metrics. It invalidates
# stored scores. tests/evaluation/test_golden.py holds the expected numbers of each revision.
EVALUATOR_REVISION = 1

COCO_SIZE_BINS = (32, 96)

BoxSize = Annotated[float, Field(gt=0, lt=100_000)]


@dataclass(frozen=True)
class Protocol:
    """A rule for scoring detections.

    Attributes:
        description: its name in captions.
        integration: how AP is read from the precision envelope.
        has_voc_matching: a detection can match only the box that it overlaps most, even if that is taken.
        max_detections: the limit on the scored detections of each group of `limit_columns`, if any.
        limit_columns: the columns of the predictions whose groups `max_detections` applies to.
        recall_limits: the numbers of detections per image at which average recall is reported.
        size_bins: its own boundaries between box sizes, if it has any.
        weights_classes_by_images: a class enters a mean once for each image that contains it.
        drops_ignored_boxes: ground truth in an ignored region is removed instead of marked difficult.
    """

    description: str
    integration: Literal["101_point", "11_point", "area"] = "101_point"
    has_voc_matching: bool = False
    max_detections: int | None = None
    limit_columns: tuple[str, ...] = ("image",)
    recall_limits: tuple[int, ...] = ()
    size_bins: tuple[float, ...] | None = None
    weights_classes_by_images: bool = False
    drops_ignored_boxes: bool = False


ProtocolName = Literal["coco", "voc07", "voc12", "visdrone", "aitod"]
PROTOCOLS = {
    "coco": Protocol("COCO AP"),
    "voc07": Protocol("VOC 2007 11-point AP", "11_point", has_voc_matching=True),
    "voc12": Protocol("VOC 2012 all-point AP", "area", has_voc_matching=True),
    "visdrone": Protocol(
        "AP by the VisDrone toolkit's protocol (500 detections per image, classes weighted by their images)",
        "area",
        max_detections=500,
        recall_limits=(1, 10, 100, 500),
        weights_classes_by_images=True,
        drops_ignored_boxes=True,
    ),
    "aitod": Protocol(
        "COCO AP by AI-TOD's protocol (1,500 detections per image and class)",
        max_detections=1500,
        limit_columns=("image", "class_name"),
        size_bins=(8, 16, 32),
    ),
}


class EvaluationSettings(BaseModel):
    """The validated `evaluation.*` keys, which docs/evaluation.md explains."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    nms_iou: Fraction = 0.7
    min_score: Fraction = 0.001
    max_detections: Annotated[int, Field(gt=0)] | None = None  # per view; None derives it from the data
    confidence: Literal["auto", "best_f1"] | Fraction = "auto"
    size_bins: tuple[BoxSize, BoxSize] = COCO_SIZE_BINS  # square root of the area, in original pixels
    # Omitted from a dump at their defaults, which keeps the ids of evaluations that do not set them.
    protocol: Literal["auto", ProtocolName] = Field(default="auto", exclude_if=lambda name: name == "auto")
    nms: Literal["hard", "soft"] = Field(default="hard", exclude_if=lambda name: name == "hard")

    def resolve_protocol(self, data: DataSettings) -> Self:
        """Return a copy in which `protocol=auto` is replaced by the official protocol of `data`, or coco."""
        name = (data.protocol or "coco") if self.protocol == "auto" else self.protocol
        return self.model_copy(update={"protocol": name})

    def get_protocol(self) -> Protocol:
        """Return the protocol that `protocol` names; COCO's while it is auto."""
        return PROTOCOLS["coco" if self.protocol == "auto" else self.protocol]

    def get_size_bins(self) -> tuple[float, ...]:
        """Return the protocol's own size bins while `size_bins` has its default, else `size_bins`."""
        return (self.size_bins == COCO_SIZE_BINS and self.get_protocol().size_bins) or self.size_bins

    @field_validator("size_bins")
    @classmethod
    def _check_ascending(cls, size_bins: tuple[float, float]) -> tuple[float, float]:
        if size_bins[0] >= size_bins[1]:
            raise ValueError("must be two ascending sizes in pixels, such as [32,96]")
        return size_bins
