"""Export a run's detector to ONNX, and verify the model against torch with ONNX Runtime."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from rsablate.data.demo import draw_scene
from rsablate.data.views import PAD_VALUE, resize_and_pad
from rsablate.errors import UserError
from rsablate.evaluation.inference import convert_to_images
from rsablate.models.detector import Detector, fuse_detector
from rsablate.runs.attempt import describe_error
from rsablate.runs.load import TrainedRun

log = logging.getLogger(__name__)

OPSET_VERSION = 18
INPUT_NAME, OUTPUT_NAMES = "images", ["boxes", "scores"]
# Tracing specializes a batch size of 1. Verification uses other sizes, to prove that the axis is dynamic.
TRACED_BATCH_SIZE, VERIFIED_BATCH_SIZES = 2, (1, 3)
# Absolute for scores. Relative to image_size for boxes, whose float32 rounding error exceeds 0.001 px.
TOLERANCE = 1e-3


class OutputErrors(NamedTuple):
    """The maximum absolute differences between the outputs of ONNX Runtime and torch."""

    boxes: float  # in input pixels
    scores: float

    def __str__(self) -> str:
        return f"{self.boxes:.1e} px on boxes and {self.scores:.1e} on scores"


class DecodedDetector(nn.Module):
    """Maps images (B, 3, S, S) in [0, 1] to xyxy boxes (B, A, 4) and scores (B, A, classes), before NMS."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.detector.head.decode(self.detector(images))


def export_run(run: TrainedRun, image_size: int) -> tuple[bytes, OutputErrors]:
    """Convert the detector of `run` for inputs (B, 3, image_size, image_size), and verify it.

    Returns:
        The serialized ONNX model, and its errors on generated images.

    Raises:
        UserError: if the export fails or an error exceeds `TOLERANCE`. It names the option that causes this.
    """
    log.info("Exporting at %d px. This can take a minute.", image_size)
    try:
        model = convert_to_onnx(run.detector, image_size, _build_metadata(run, image_size))
        batches = [_generate_images(batch_size, image_size) for batch_size in VERIFIED_BATCH_SIZES]
        batch_errors = [measure_output_errors(model, run.detector, images) for images in batches]
        max_errors = OutputErrors(*np.max(batch_errors, axis=0).tolist())
        limits = OutputErrors(TOLERANCE * image_size, TOLERANCE)
        if not np.less_equal(max_errors, limits).all():
            raise UserError(f"ONNX Runtime differs from torch by {max_errors}, over the limits of {limits}")
    # A user's module can make the exporter or the runtime raise any exception.
    except Exception as error:
        log.info("The export failed. Exporting each option alone, to find the cause.")
        cause = _find_failing_option(run, image_size) or _describe_root_cause(error)
        raise UserError(f"{run.directory.path} cannot be exported: {cause}") from error
    return model, max_errors


def convert_to_onnx(detector: Detector, image_size: int, metadata: dict[str, Any]) -> bytes:
    """Return a fused copy of `detector` as a serialized ONNX model, with `metadata` values as JSON."""
    images = _generate_images(TRACED_BATCH_SIZE, image_size)
    decoded_detector = DecodedDetector(fuse_detector(detector)).eval()
    model = _trace_module(decoded_detector, (images,), input_names=[INPUT_NAME], output_names=OUTPUT_NAMES)
    for node in model.graph.node:  # remove stack traces, which contain local paths
        node.ClearField("metadata_props")
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    return model.SerializeToString()


def measure_output_errors(model: bytes, detector: Detector, images: Tensor) -> OutputErrors:
    """Compare the ONNX `model` on `images` (B, 3, S, S) with the unfused `detector`, to check fusion too."""
    actual = _run_onnx_model(model, [images])
    with torch.inference_mode():
        expected = DecodedDetector(detector)(images)
    pairs = zip(actual, expected, strict=True)
    return OutputErrors(*(float(np.abs(array - tensor.numpy()).max()) for array, tensor in pairs))


def _trace_module(module: nn.Module, inputs: tuple[Any, ...], **names: Any) -> Any:
    """Return the ONNX `ModelProto` of `module`, with a dynamic first axis in each tensor of `inputs`."""
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            inputs,
            dynamic_shapes=tree_map(
                lambda value: {0: "batch"} if isinstance(value, Tensor) else None, inputs
            ),
            opset_version=OPSET_VERSION,
            dynamo=True,
            verbose=False,
            **names,
        )
    assert program is not None
    return program.model_proto


def _run_onnx_model(model: bytes, inputs: list[Tensor]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [node.name for node in session.get_inputs()]
    return session.run(None, {name: x.contiguous().numpy() for name, x in zip(names, inputs, strict=True)})


def _find_failing_option(run: TrainedRun, image_size: int) -> str | None:
    """Describe the innermost slot option whose module fails to export alone; None if each one exports."""
    detector, inputs = fuse_detector(run.detector), {}
    # One module per option. Records are in order of completion, so inner modules come first.
    records = {(record.slot, record.target): record for record in detector.build_records if record.option}
    hooks = [
        record.module.register_forward_pre_hook(
            lambda module, arguments: inputs.update({module: copy.deepcopy(arguments)})
        )
        for record in records.values()
    ]
    with torch.no_grad(), suppress(Exception):  # the last module that received inputs then fails below
        detector(_generate_images(TRACED_BATCH_SIZE, image_size))
    for hook in hooks:
        hook.remove()
    for record in records.values():
        if record.module in inputs and (
            cause := _describe_export_failure(record.module, inputs[record.module])
        ):
            choice = run.result.choices.get(record.slot)
            option = f"{record.slot}={choice}" if choice else record.slot
            return (
                f"{option} ({type(record.module).__name__} at {record.stage}) does not support ONNX. {cause}"
            )
    return None


def _describe_export_failure(module: nn.Module, inputs: tuple[Any, ...]) -> str | None:
    """Export `module` on `inputs`, run it on their first sample, and return why that fails, if it does."""
    sample = tree_map(lambda value: value[:1] if isinstance(value, Tensor) else value, inputs)
    try:
        model = _trace_module(module, inputs).SerializeToString()
        actual = _run_onnx_model(model, [value for value in tree_leaves(sample) if isinstance(value, Tensor)])
        with torch.no_grad():
            pairs = zip(actual, tree_leaves(module(*sample)), strict=True)
        if not all(
            np.allclose(array, x.numpy(), TOLERANCE, TOLERANCE * float(x.abs().max())) for array, x in pairs
        ):
            return "ONNX Runtime differs from torch on it. Is it random in eval mode?"
    except Exception as error:
        return _describe_root_cause(error)
    return None


def _build_metadata(run: TrainedRun, image_size: int) -> dict[str, Any]:
    needs_nms = run.detector.head.needs_nms
    return {
        "class_names": run.class_names,
        "image_size": image_size,
        "input": f"RGB in 0..1, the long side resized to image_size, at the top left of grey {PAD_VALUE}/255",
        "outputs": "boxes: x1, y1, x2, y2 in input pixels; scores: one for each class; "
        + ("before NMS" if needs_nms else "the head needs no NMS"),
        "needs_nms": needs_nms,
        "nms": getattr(run.evaluation, "nms", "hard") if needs_nms else None,
        "confidence": run.confidence,
        "nms_iou": run.evaluation.nms_iou if needs_nms else None,
        **run.data.model_dump(include={"bands", "value_range", "tile_size"}),
        "run": run.result.id,
        "rsablate": version("rsablate"),
    }


def _generate_images(count: int, side: int) -> Tensor:
    scenes = [draw_scene(np.random.default_rng([count, index]))[0] for index in range(count)]
    pixels = np.stack([resize_and_pad(scene, np.array([side, side]), side) for scene in scenes])
    return convert_to_images(pixels, torch.device("cpu")).contiguous()


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings, which concern its internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _describe_root_cause(error: BaseException) -> str:
    if error.__cause__:
        return _describe_root_cause(error.__cause__)
    return str(error) if isinstance(error, UserError) else describe_error(error)[:400]
