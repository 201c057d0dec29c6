"""Captions that state how a table's numbers were obtained, and caveats on their validity."""

from collections.abc import Iterator, Sequence

from rsablate.reporting.analysis import Analysis
from rsablate.reporting.labels import format_count, format_detector_label, join_unique
from rsablate.reporting.runs import Run
from rsablate.reporting.variants import DatasetGroup, partition_by_key

# Conditions that can differ between rows without being an axis of the study.
_CONFOUNDERS = {
    "precision": "floating-point precision",
    "numerics": "the version of rsablate's numerics",
    "evaluator_revision": "the revision of the evaluator",
}
_NMS_LABELS = {"hard": "NMS at IoU {iou}", "soft": "Soft-NMS", "none": "no NMS"}


def format_demo_warning(runs: Sequence[Run]) -> str:
    """Return a warning if any of `runs` used `data=demo`, and otherwise an empty string."""
    is_demo = any(run.choices.get("data") == "demo" for run in runs)
    return "Demo data: generated scenes, which say nothing about real imagery." if is_demo else ""


def format_data_caption(groups: Sequence[DatasetGroup]) -> str:
    """Return one sentence per group: `NWPU VHR-10, val split (130 images, 780 boxes).`"""
    return " ".join(f"{_format_scored_split(group)}." for group in groups if group.runs)


def format_setup_caption(analysis: Analysis) -> str:
    """Return the data, split, detector, recipe, seeds and evaluation protocol of the study."""
    runs = analysis.runs
    if not runs:
        return "No run has finished."
    data_sentences = [
        f"{_format_scored_split(group)}; {group.runs[0].provenance.split_description}".rstrip("; .") + "."
        for group in analysis.groups
        if group.runs
    ]
    shared_choices = {
        key: value
        for key, value in runs[0].options.items()
        if all(run.options.get(key) == value for run in runs)
    }
    detector = format_detector_label(shared_choices)
    subject = f"{detector} trained" if detector else "Trained"
    recipe = join_unique(run.choices.get("recipe") for run in runs)
    epochs, batch_size, image_size, precision = (
        join_unique(run.conditions.get(key) for run in runs)
        for key in ("epochs", "batch_size", "image_size", "precision")
    )
    seeds = sorted({run.seed for run in runs})
    sentences = [
        *data_sentences,
        f"{subject} from {_format_initialization(runs)} with the {recipe} recipe:",
        f"{epochs} {'epoch' if epochs == '1' else 'epochs'},",
        f"batch {batch_size}, {image_size} px, {precision},",
        f"{'seeds' if len(seeds) > 1 else 'seed'} {join_unique(seeds, ', ')}.",
        f"Final averaged weights, {format_protocol_caption(runs)}.",
        format_confidence_caption("P and R", runs),
        f"Scores in %. {format_spread_caption(runs)}",
    ]
    return " ".join(sentences)


def format_protocol_caption(runs: Sequence[Run]) -> str:
    """Return the scoring protocol and the suppression of duplicates: `COCO AP, NMS at IoU 0.7`."""
    protocols = join_unique(run.protocol.get("description") or "COCO AP" for run in runs)
    methods = [
        _NMS_LABELS.get(members[0].protocol.get("nms", "hard"), "NMS").format(
            iou=join_unique(run.protocol.get("nms_iou") for run in members)
        )
        for members in partition_by_key(runs, lambda run: run.protocol.get("nms", "hard"))
    ]
    return f"{protocols}, {join_unique(methods)}"


def format_class_coverage_caption(groups: Sequence[DatasetGroup]) -> str:
    """Return a sentence for each group whose means leave out a class, or an empty string."""
    return " ".join(
        f"{group.name}: {coverage}."
        for group in groups
        if group.runs and (coverage := _format_coverage(group))
    )


def format_spread_caption(runs: Sequence[Run]) -> str:
    """Return the sentence that explains ± and bold type."""
    has_several_seeds = len({run.seed for run in runs}) > 1
    return (
        f"{'Mean ± standard deviation over seeds' if has_several_seeds else 'One seed'}; best value in bold."
    )


def format_confidence_caption(subject: str, runs: Sequence[Run]) -> str:
    """Return the sentence that gives the confidence threshold of `subject`, a plural such as `P and R`."""
    rules = join_unique(run.protocol.get("confidence_rule") for run in runs)
    thresholds = sorted(
        {round(value, 2) for run in runs if (value := run.metrics.get("confidence")) is not None}
    )
    if not thresholds or join_unique(thresholds) in rules:
        return f"{subject} are taken at {rules}."
    span = f"{thresholds[0]:g} to {thresholds[-1]:g}" if len(thresholds) > 1 else thresholds[0]
    return f"{subject} are taken at {rules} ({span})."


def format_throughput_caption(analysis: Analysis) -> str:
    """Return the FPS protocol and device, or an empty string if no variant was timed."""
    throughput = analysis.throughput
    if not throughput.device:
        return ""
    method = (
        f"Rows were timed together, in {throughput.round_count} interleaved rounds; mean ± standard "
        "deviation of the rounds' medians."
        if throughput.round_count > 1
        else "Rows were timed separately, once each, so small gaps may be noise."
    )
    return f"FPS: batch 1, layers fused, without NMS unless stated, on {throughput.device}. {method}"


def collect_caveats(analysis: Analysis) -> list[str]:
    """Return the distinct notes on missing runs and on conditions that confound a comparison."""
    notes = [
        format_demo_warning(analysis.runs),
        *_describe_absent_classes(analysis),
        *_describe_missing_runs(analysis),
        *_describe_evaluation_changes(analysis),
        *_describe_unresolved_imports(analysis),
    ]
    for group in analysis.groups:
        notes += [*_describe_pretrained_fractions(group), *_describe_confounders(analysis, group)]
    return [note for note in dict.fromkeys(notes) if note]


def _format_scored_split(group: DatasetGroup) -> str:
    run = group.runs[0]
    image_count, box_count = run.protocol.get("images"), run.protocol.get("boxes")
    size = (
        f" ({format_count(image_count, 'image')}, {box_count:,} boxes)" if image_count and box_count else ""
    )
    return join_unique([f"{group.name}, {_format_split(run)}{size}", _format_coverage(group)], "; ")


def _format_split(run: Run) -> str:
    return "all images" if run.provenance.split == "all" else f"{run.provenance.split} split"


def _format_coverage(group: DatasetGroup) -> str | None:
    run = group.runs[0]
    return (
        f"means cover {run.scored_class_count} of {len(run.per_class)} classes"
        if run.absent_classes
        else None
    )


def _format_initialization(runs: Sequence[Run]) -> str:
    pretrained = [run for run in runs if run.settings.get("weights") or run.pretrained_share]
    fractions = sorted(run.pretrained_share for run in pretrained if run.pretrained_share is not None)
    span = join_unique((f"{fraction:.1%}" for fraction in fractions[:1] + fractions[-1:]), " to ")
    label = f"pretrained weights ({span} of the parameters)" if span else "pretrained weights"
    return join_unique([label if pretrained else None, "scratch" if len(pretrained) < len(runs) else None])


def _describe_absent_classes(analysis: Analysis) -> Iterator[str]:
    for group in analysis.groups:
        for run in group.runs:
            if names := ", ".join(run.absent_classes):
                yield (
                    f"{group.name}, {_format_split(run)}: there is no box of {names}, so P, R and mAP are "
                    f"means over {run.scored_class_count} of {len(run.per_class)} classes."
                )


def _describe_missing_runs(analysis: Analysis) -> Iterator[str]:
    has_unfinished_runs = False
    for group in analysis.groups:
        dataset = f" on {group.name}" if len(analysis.groups) > 1 else ""
        for variant in group.variants:
            for missing_runs in partition_by_key(variant.missing, lambda run: (run.status, run.cause)):
                status, cause = missing_runs[0].status, missing_runs[0].cause
                if status == "unfinished":
                    has_unfinished_runs = True
                else:
                    seeds = join_unique((run.seed for run in missing_runs), ", ")
                    yield f"{variant.label}{dataset}, seed {seeds}, {status}: {cause}"
    if has_unfinished_runs:
        yield "Unfinished runs have no result yet: they are waiting, training or were stopped."


def _describe_evaluation_changes(analysis: Analysis) -> Iterator[str]:
    if len(analysis.groups) > 1:
        yield "The data or its split differs between blocks. Rows are compared only within their block."
    for axis in analysis.study.axes:
        if axis.partition(".")[0] == "evaluation":
            yield f"{axis} changes how detections are scored, so a gap need not come from the detector."


def _describe_unresolved_imports(analysis: Analysis) -> Iterator[str]:
    for variant in analysis.variants:
        if imports := [item for run in variant.runs for item in run.provenance.unresolved_imports]:
            yield (
                f"{variant.label} may load code that its run id does not cover, so an edit to that code "
                f"trains no new run: {join_unique(imports, '; ')}."
            )


def _describe_pretrained_fractions(group: DatasetGroup) -> Iterator[str]:
    fractions = {
        variant.label: f"{variant.runs[0].pretrained_share or 0:.1%}" for variant in group.finished_variants
    }
    if len(set(fractions.values())) > 1:
        yield f"Rows start with different shares of pretrained parameters: {_join_row_values(fractions)}."


def _describe_confounders(analysis: Analysis, group: DatasetGroup) -> Iterator[str]:
    for key, description in _CONFOUNDERS.items():
        values = {variant.label: str(variant.runs[0].conditions[key]) for variant in group.finished_variants}
        if key not in analysis.study.axes and len(set(values.values())) > 1:
            yield f"Rows also differ in {description}: {_join_row_values(values)}."


def _join_row_values(values: dict[str, str]) -> str:
    return "; ".join(f"{label} {value}" for label, value in values.items())
