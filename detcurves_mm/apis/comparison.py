"""`compare`: the comparison of runs that are given as files or as records."""

import os
from string import ascii_uppercase
from typing import Any

from ..analysis.bootstrap import DEFAULT_RESAMPLE_COUNT, validate_resampling
from ..analysis.comparison import DEFAULT_MARGIN, Comparison, Run, compare_runs, validate_margin
from ..evaluation.pipeline import evaluate_records
from ..formats.alignment.image_selection import align_runs
from ..formats.ownership import get_sources, register_sources
from ..formats.registry import read_detections
from ..structures.records import Detections, GroundTruth
from ..utils.errors import InputError
from ..utils.fileio import PathLike
from .evaluation import load_ground_truth_and_protocol

RUN_NAMES = ascii_uppercase


def compare(
    ground_truth: GroundTruth | PathLike,
    a: Detections | PathLike,
    b: Detections | PathLike,
    *more: Detections | PathLike,
    protocol: str | None = None,
    margin: float = DEFAULT_MARGIN,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
    images: PathLike | None = None,
    image_sizes: PathLike | None = None,
    listed_only: bool = False,
    **options: Any,
) -> Comparison:
    """Compare one or more runs with a baseline run on the same images.

    Args:
        ground_truth: A path, or the result of `read_ground_truth`.
        a: The baseline run: a path, or the result of `read_detections`.
        b: The run to compare with `a`.
        *more: Further runs to compare with `a`.
        protocol: The protocol's name. The default is that of the ground truth's format.
        margin: Two runs are equivalent if the confidence interval of their difference in the
            primary metric is within [-margin, margin].
        resamples: The number of bootstrap resamples.
        seed: The random seed of the bootstrap.
        images: The image directory, as in `evaluate`.
        image_sizes: A file of image sizes, as in `evaluate`.
        listed_only: If True, evaluate only the images that all runs list.
        **options: The protocol options of `evaluate`, such as `iou_thr` and `max_dets`.

    Returns:
        The verdict, the metric differences and their likely causes for each run after `a`.

    Raises:
        InputError: If an input or an option is invalid.
    """
    inputs = (a, b, *more)
    if len(inputs) > len(RUN_NAMES):
        raise InputError(f'at most {len(RUN_NAMES)} runs can be compared, got {len(inputs)}')
    validate_margin(margin)
    validate_resampling(resamples, seed)
    gt_records, resolved_protocol = load_ground_truth_and_protocol(
        ground_truth, protocol, images, image_sizes, **options
    )
    # Class IDs are not remapped, because that would hide a `class_mapping` fault.
    run_detections = [
        run if isinstance(run, Detections) else read_detections(run, gt_records, as_written=True)
        for run in inputs
    ]
    runs = []
    for index, records in enumerate(align_runs(gt_records, run_detections, listed_only)):
        result, run = evaluate_records(*records, resolved_protocol), inputs[index]
        register_sources(result.inputs.ground_truth, get_sources(gt_records))
        register_sources(result.inputs.detections, get_sources(run_detections[index]))
        source = '' if isinstance(run, Detections) else os.fspath(run)
        runs.append(Run(RUN_NAMES[index], source, result))
    return compare_runs(runs, margin, resamples, seed)
