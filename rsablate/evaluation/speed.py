"""Frames a second under one protocol: batch 1, fused, float32, warmed up, in interleaved rounds."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsablate.evaluation.detection import DEFAULT_MAX_DETECTIONS, NmsKind, apply_nms
from rsablate.evaluation.inference import Inference, convert_to_images
from rsablate.models.detector import Detector

WARM_UP_SECONDS, MIN_WARM_UP_FRAMES = 0.2, 2
ROUND_COUNT = 8
ROUND_SECONDS, MIN_ROUND_FRAMES = 0.1, 3  # for each detector
# The scene that NMS is given, and its usual thresholds at prediction time.
OBJECTS, CANDIDATES_PER_OBJECT = 30, 10
NMS_SCORE, NMS_IOU = 0.25, 0.7


class FrameTimer:
    """Times a fused copy of `detector`, which is warmed up on construction.

    `record` turns the forward pass into the replay of a CUDA graph, which is then timed instead.
    """

    def __init__(
        self,
        detector: Detector,
        image_size: int,
        record: Callable[[Callable[[], object]], Callable[[], None]] | None = None,
    ) -> None:
        # A CUDA graph reads the memory of these two objects, so they must outlive it.
        self.inference = Inference(detector, "fp32")
        noise = np.random.default_rng(0).integers(256, size=(1, image_size, image_size, 3), dtype=np.uint8)
        self.image = convert_to_images(noise, self.inference.device)
        _, anchors, classes = self.inference(self.image)[1].shape
        scene = make_standard_scene(anchors, classes, image_size)
        self.boxes, self.scores = (part.to(self.inference.device) for part in scene)
        self.nms_kind: NmsKind = "hard" if self.inference.needs_nms else "none"
        forward = partial(self.inference, self.image)
        self.forward: Callable[[], object] = record(forward) if record else forward
        self.measure_round(WARM_UP_SECONDS, MIN_WARM_UP_FRAMES)

    def measure_round(self, seconds: float, min_frame_count: int) -> tuple[float, float]:
        """Return the median FPS from an image on the device to decoded boxes, and that to detections."""
        frames: list[tuple[float, float]] = []
        deadline = self._read_clock() + seconds
        while (start := self._read_clock()) < deadline or len(frames) < min_frame_count:
            self.forward()
            decoded_time = self._read_clock()
            apply_nms(self.boxes, self.scores, NMS_SCORE, NMS_IOU, DEFAULT_MAX_DETECTIONS, self.nms_kind)
            frames.append((decoded_time - start, self._read_clock() - start))
        without_nms, with_nms = np.median(frames, axis=0).tolist()
        return 1 / without_nms, 1 / with_nms

    def _read_clock(self) -> float:
        if self.inference.device.type != "cpu":
            torch.accelerator.synchronize(self.inference.device)
        return time.perf_counter()


def measure_interleaved_fps(timers: Sequence[FrameTimer]) -> list[dict[str, list[float]]]:
    """Return `fps` and `fps_with_nms` of each timer in each round.

    Every round times all of them, in the reverse order of the previous round, so that a change in the
    machine's speed affects them equally.
    """
    rounds: dict[FrameTimer, list[tuple[float, float]]] = {timer: [] for timer in timers}
    for round_index in range(ROUND_COUNT):
        for timer in timers[:: -1 if round_index % 2 else 1]:
            rounds[timer].append(timer.measure_round(ROUND_SECONDS, MIN_ROUND_FRAMES))
    return [
        {"fps": [fps for fps, _ in speeds], "fps_with_nms": [fps for _, fps in speeds]}
        for speeds in rounds.values()
    ]


def make_standard_scene(anchors: int, classes: int, image_size: int) -> tuple[Tensor, Tensor]:
    """Boxes and scores shaped like a head's output, with near-duplicates of a fixed number of objects.

    Real output would make NMS time depend on the images and on how training went, and so differ between rows
    of one architecture.
    """
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 0.9, (OBJECTS, 2))
    objects = np.hstack([corners, corners + rng.uniform(0.05, 0.1, (OBJECTS, 2))])
    object_index = np.arange(anchors) % OBJECTS
    boxes = (objects[object_index] + rng.uniform(-0.001, 0.001, (anchors, 4))) * image_size
    scores = np.zeros((anchors, classes))
    candidates = np.arange(min(anchors, OBJECTS * CANDIDATES_PER_OBJECT))
    scores[candidates, object_index[candidates] % classes] = rng.uniform(0.3, 1, len(candidates))
    return torch.tensor(boxes, dtype=torch.float32), torch.tensor(scores, dtype=torch.float32)
