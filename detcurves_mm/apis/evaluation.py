"""Evaluation of files or records. This module imports neither torch nor matplotlib."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..evaluation.pipeline import check_ground_truth, evaluate_records
from ..evaluation.protocols.base import Protocol
from ..evaluation.protocols.registry import build_protocol
from ..evaluation.result import Result
from ..formats.alignment.image_selection import align_records
from ..formats.image_index import ImageSource
from ..formats.ownership import InputSource, get_sources, register_sources
from ..formats.registry import read_detections, read_ground_truth
from ..structures.records import Detections, GroundTruth
from ..utils.errors import Finding
from ..utils.fileio import PathLike

if TYPE_CHECKING:  # Functions import `analysis` on first use, because `evaluate` does not need it.
    from ..analysis.diagnosis import Diagnosis

MessageFormatter = Callable[[str], str]


class EvaluationInputs(NamedTuple):
    """Ground truth and detections of the same images and classes, and their protocol."""

    ground_truth: GroundTruth
    detections: Detections
    protocol: Protocol


def evaluate(
    ground_truth: GroundTruth | PathLike,
    detections: Detections | PathLike,
    protocol: str | None = None,
    *,
    images: PathLike | None = None,
    image_sizes: PathLike | None = None,
    listed_only: bool = False,
    **options: Any,
) -> Result:
    """Evaluate detections against ground truth.

    Args:
        ground_truth: A file or directory, or the records from `read_ground_truth`.
        detections: A file or directory, or the records from `read_detections`.
        protocol: The protocol's name. The default is that of the ground truth's format.
        images: The image directory, for image sizes and overlays.
        image_sizes: A text file of `name width height` lines.
        listed_only: Whether to evaluate only the images that the detections list.
        options: The protocol's `iou_thr`, `iou_thrs`, `max_dets`, `max_fppi` and `input_size`.

    Returns:
        The metrics, counts, curves and findings.

    Raises:
        InputError: A file or an option is invalid.
    """
    options.update(images=images, image_sizes=image_sizes, listed_only=listed_only)
    return _evaluate_inputs(load_inputs(ground_truth, detections, protocol, **options))


def load_inputs(
    ground_truth: GroundTruth | PathLike,
    detections: Detections | PathLike,
    protocol: str | None = None,
    *,
    images: PathLike | None = None,
    image_sizes: PathLike | None = None,
    listed_only: bool = False,
    **options: Any,
) -> EvaluationInputs:
    """Read and align the inputs of `evaluate`, which documents the arguments."""
    gt_records, built_protocol = load_ground_truth_and_protocol(
        ground_truth, protocol, images, image_sizes, **options
    )
    if not isinstance(detections, Detections):
        detections = read_detections(detections, gt_records)
    aligned_gt, aligned_detections = align_records(gt_records, detections, listed_only)
    register_sources(aligned_gt, get_sources(gt_records))
    register_sources(aligned_detections, get_sources(detections))
    return EvaluationInputs(aligned_gt, aligned_detections, built_protocol)


def load_ground_truth_and_protocol(
    ground_truth: GroundTruth | PathLike,
    protocol: str | None,
    images: PathLike | None,
    image_sizes: PathLike | None,
    **options: Any,
) -> tuple[GroundTruth, Protocol]:
    """Load the ground truth and build the protocol of `evaluate`, which documents the arguments.

    Returns:
        The ground truth with its image paths and sizes, and a protocol that accepts it.
    """
    if not isinstance(ground_truth, GroundTruth):
        ground_truth = read_ground_truth(ground_truth, images=images, image_sizes=image_sizes)
    elif images or image_sizes:
        catalog = ImageSource(images, image_sizes).add_paths_and_sizes(ground_truth.catalog)
        ground_truth = replace(ground_truth, catalog=catalog)
        if image_sizes:
            register_sources(ground_truth, [InputSource.from_paths([image_sizes])])
    built_protocol = build_protocol(protocol or ground_truth.protocol, **options)
    check_ground_truth(ground_truth, built_protocol)
    return ground_truth, built_protocol


def analyze_inputs(
    inputs: EvaluationInputs,
    target_precision: float | None = None,
    format_message: MessageFormatter = str,
) -> tuple[Result, 'Diagnosis | None']:
    """Evaluate `inputs`, and check the detections for pipeline faults.

    Args:
        inputs: The return value of `load_inputs`.
        target_precision: The target precision of the diagnosis, or None for no diagnosis.
        format_message: Applied to the message of every finding.

    Returns:
        The result, whose findings include the faults, and the diagnosis if one was requested.
    """
    from ..analysis.faults.attribution import add_pipeline_findings

    result = reword_findings(add_pipeline_findings(_evaluate_inputs(inputs)), format_message)
    if target_precision is None:
        return result, None
    return result, compute_diagnosis(result, target_precision, format_message)


def compute_diagnosis(
    result: Result, target_precision: float, format_message: MessageFormatter
) -> 'Diagnosis':
    """Return the diagnosis of `result`, with `format_message` applied to its faults."""
    from ..analysis.diagnosis import diagnose

    diagnosis = diagnose(result, target_precision)
    faults = [Finding(fault.kind, format_message(fault.message)) for fault in diagnosis.faults]
    return replace(diagnosis, faults=faults)


def reword_findings(result: Result, format_message: MessageFormatter) -> Result:
    """Return `result` with `format_message` applied to the message of every finding."""
    findings = [Finding(item.kind, format_message(item.message)) for item in result.findings]
    return replace(result, findings=tuple(findings))


def _evaluate_inputs(inputs: EvaluationInputs) -> Result:
    """Evaluate `inputs`, and register their source files for the result's records."""
    result = evaluate_records(inputs.ground_truth, inputs.detections, inputs.protocol)
    register_sources(result.inputs.ground_truth, get_sources(inputs.ground_truth))
    register_sources(result.inputs.detections, get_sources(inputs.detections))
    return result
