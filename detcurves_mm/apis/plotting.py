"""Evaluations that write plots. The output paths are checked before any metric is computed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..analysis.diagnosis import DEFAULT_TARGET_PRECISION, Diagnosis
from ..evaluation.result import Result
from ..formats.fddb_roc import PublishedCurve
from ..formats.ownership import InputFiles, OutputDirectory
from ..formats.registry import list_detection_files, read_ground_truth
from ..reports.comparison import COMPARISON_FILES
from ..reports.tables import format_findings, format_summary
from ..reports.writer import (
    HTML_REPORT_FILE,
    list_report_files,
    open_report_writer,
    read_published_curves,
)
from ..structures.records import GroundTruth
from ..utils.fileio import PathLike
from ..visualization import curve_plots, display
from ..visualization.overlays import OverlayRenderer, check_overlay_directory
from .evaluation import (
    EvaluationInputs,
    MessageFormatter,
    analyze_inputs,
    compute_diagnosis,
    load_inputs,
)

DEFAULT_OUTPUT_DIRECTORY = Path('work_dirs/curves')
OVERLAY_DIRECTORY = 'images'


def draw_curves(
    resultsfile: PathLike,
    groundtruthfile: PathLike,
    show_images: bool = False,
    threshold: float = 0.5,
    *,
    protocol: str = 'fddb',
    out: PathLike = DEFAULT_OUTPUT_DIRECTORY,
    published: Sequence[PathLike] = (),
    **options: Any,
) -> Result:
    """Print the metrics, and plot the ROC and PR curves in `out`/curves.png and in a window.

    Args:
        resultsfile: The detections.
        groundtruthfile: The ground truth.
        show_images: Whether to also write overlays to `out`/images.
        threshold: The IoU threshold.
        protocol: The protocol's name.
        out: The output directory.
        published: FDDB ROC files to plot with the curves.
        options: The other options of `evaluate`, such as `images` and `image_sizes`.

    Returns:
        The metrics, counts, curves and findings.

    Raises:
        InputError: An input is invalid, or an output file would replace an input or a user's file.
    """
    inputs = load_inputs(groundtruthfile, resultsfile, protocol, iou_thr=threshold, **options)
    directory, curves = Path(out), read_published_curves(inputs.protocol, published)
    file_names = [*list_report_files(inputs.protocol), 'curves.png']
    input_files = _check_output_paths(directory, file_names, show_images, inputs, curves)
    result, _ = analyze_inputs(inputs)
    image_paths = [directory / 'curves.png']
    if show_images:
        image_paths += OverlayRenderer(result).write(directory / OVERLAY_DIRECTORY)
    with open_report_writer(directory, input_files) as writer:
        writer.add_result(result, curves)
        writer.add_plot('curves', curve_plots.plot_roc_and_pr, result)
    print(f'{format_summary(result)}\n{format_findings(result)}\nThe plots are in {directory}')
    display.show_images(image_paths)
    return result


def evaluate_to_directory(
    inputs: EvaluationInputs,
    directory: Path,
    *,
    published: Sequence[PathLike],
    show_images: bool,
    target_precision: float | None,
    format_message: MessageFormatter,
    on_result: Callable[[Result, Diagnosis | None], None],
) -> list[Path]:
    """Evaluate `inputs`, and write the metrics, the plots and the HTML report.

    Args:
        inputs: The return value of `load_inputs`.
        directory: The output directory.
        published: FDDB ROC files to plot with the curves.
        show_images: Whether to also write overlays.
        target_precision: The target precision of the diagnosis, or None for no diagnosis.
        format_message: Applied to the message of every finding.
        on_result: Called before any file is written, so that a failed write loses no metrics.

    Returns:
        The paths of the overlays, by descending number of errors.
    """
    curves = read_published_curves(inputs.protocol, published)
    has_diagnosis = target_precision is not None
    file_names = [*list_report_files(inputs.protocol, has_diagnosis), HTML_REPORT_FILE]
    input_files = _check_output_paths(directory, file_names, show_images, inputs, curves)
    result, diagnosis = analyze_inputs(inputs, target_precision, format_message)
    renderer = OverlayRenderer(result) if show_images else None
    on_result(result, diagnosis)
    with open_report_writer(directory, input_files) as writer:
        writer.add_result(result, curves, diagnosis)
        writer.add_page(
            result, diagnosis or compute_diagnosis(result, DEFAULT_TARGET_PRECISION, format_message)
        )
    return renderer.write(directory / OVERLAY_DIRECTORY) if renderer else []


def prepare_comparison_output(
    directory: Path,
    ground_truth: PathLike,
    runs: Sequence[PathLike],
    images: PathLike | None,
    image_sizes: PathLike | None,
) -> GroundTruth:
    """Check that `write_comparison` may write to `directory`, without reading the `runs`.

    The other arguments are those of `compare`.

    Returns:
        The ground truth, which determines the files that are read from a run's directory.

    Raises:
        InputError: An output file would replace an input or a user's file.
    """
    gt_records = read_ground_truth(ground_truth, images=images, image_sizes=image_sizes)
    run_files = [path for run in runs for path in list_detection_files(run, gt_records)]
    OutputDirectory(directory, InputFiles([gt_records], run_files)).check_names(COMPARISON_FILES)
    return gt_records


def _check_output_paths(
    directory: Path,
    file_names: Sequence[str],
    has_overlays: bool,
    inputs: EvaluationInputs,
    published_curves: Sequence[PublishedCurve],
) -> InputFiles:
    """Raise `InputError` if an output file has a conflict. Otherwise, return the input files."""
    input_files = InputFiles(
        [inputs.ground_truth, inputs.detections], [curve.path for curve in published_curves]
    )
    OutputDirectory(directory, input_files).check_names(file_names)
    if has_overlays:
        catalog = inputs.ground_truth.catalog
        check_overlay_directory(directory / OVERLAY_DIRECTORY, catalog, input_files)
    return input_files
