"""The output files of a comparison: comparison.json, the plots and the HTML report."""

from collections.abc import Iterator
from pathlib import Path

from ..analysis.comparison import Comparison, PairwiseComparison
from ..formats.ownership import InputFiles, OutputDirectory
from ..formats.staging import stage_files
from ..utils.errors import Finding, InputError
from ..utils.fileio import PathLike, write_directory
from ..utils.text import format_metric_label, truncate_name
from ..visualization.canvas import encode_png
from ..visualization.curve_plots import plot_pr_comparison, plot_roc_comparison
from ..visualization.overlays import OverlayRenderer
from ..visualization.plotly_charts import CurveCharts
from . import comparison_summary as summary
from .html import Block, EmbeddedImage, Page, Section
from .tables import format_finding

COMPARISON_FILES = ('comparison.json', 'roc.png', 'pr.png', 'report.html')
MAX_IMAGES_PER_CONTRAST = 3


def write_comparison(comparison: Comparison, output_directory: PathLike) -> None:
    """Write comparison.json, roc.png, pr.png and report.html.

    Args:
        comparison: The comparison to report.
        output_directory: The directory for the files.

    Raises:
        InputError: An output file would replace an input or a file that this package did not write.
    """
    inputs = InputFiles(records for run in comparison.runs for records in run.result.inputs)
    OutputDirectory(Path(output_directory), inputs).check_names(COMPARISON_FILES)
    results = {
        f'{run.name} {truncate_name(Path(run.source).name)}': run.result for run in comparison.runs
    }
    contents = {
        'comparison.json': comparison.to_json().encode(),
        'roc.png': encode_png(plot_roc_comparison(results)),
        'pr.png': encode_png(plot_pr_comparison(results)),
        'report.html': _build_page(comparison).encode(),
    }
    with stage_files(Path(output_directory), (), inputs=inputs) as staging_directory:
        write_directory(staging_directory, contents.items())


def _build_page(comparison: Comparison) -> Page:
    contrasts, protocol = comparison.contrasts, comparison.runs[0].result.protocol
    findings = map(format_finding, summary.collect_findings(comparison))
    sections = [
        Section('Runs', [*summary.format_run_lines(comparison), *findings]),
        Section(f'Curves at IoU {protocol.curve_iou:g}', [_build_curve_charts(comparison)]),
    ]
    for contrast in contrasts:
        sections += _build_contrast_sections(comparison, contrast)
    label = format_metric_label(protocol.primary_metric, protocol.primary_spec.higher_is_better)
    return Page(
        summary.format_header(comparison),
        ' '.join(summary.format_verdict(comparison, contrast) for contrast in contrasts),
        sections,
        {f'{run.name}: {label}': f'{run.result.primary_value:.4f}' for run in comparison.runs},
        [Finding(cause.kind, cause.message) for contrast in contrasts for cause in contrast.causes],
    )


def _build_curve_charts(comparison: Comparison) -> CurveCharts:
    runs = comparison.runs
    # Classes are ordered by contribution, which exists only if the primary metric is a class mean.
    class_names = [delta.name for delta in comparison.contrasts[0].classes] or [
        name for name, curve in runs[0].result.class_curves.items() if curve.gt_count
    ]
    views = {'all classes': {run.name: run.result.curve for run in runs}}
    if len(class_names) > 1:
        for name in class_names:
            views[f'class: {name}'] = {run.name: run.result.class_curves[name] for run in runs}
    return CurveCharts(views)


def _build_contrast_sections(
    comparison: Comparison, contrast: PairwiseComparison
) -> Iterator[Section]:
    title, metric = f'{contrast.run} versus A', comparison.runs[0].result.protocol.primary_metric
    yield Section(title, summary.build_overall_tables(comparison, contrast))
    if contrast.images:
        note = f'The contribution is how much the {metric} difference drops without the image.'
        table = summary.build_image_table(contrast.run, contrast.images)
        overlays = _build_overlay_blocks(comparison, contrast)
        yield Section(f'{title}: images', [note, table, *overlays])
    if len(contrast.classes) > 1:
        note = f'The contributions sum to the {metric} difference.'
        table = summary.build_class_table(contrast.run, contrast.classes)
        yield Section(f'{title}: classes', [note, table])


def _build_overlay_blocks(comparison: Comparison, contrast: PairwiseComparison) -> Iterator[Block]:
    """Yield the name and both runs' overlays of the images with the largest contributions."""
    catalog = comparison.runs[0].result.ground_truth.catalog
    if not any(catalog.image_paths):
        return
    renderers = {
        run.name: OverlayRenderer(run.result)
        for run in comparison.runs
        if run.name in ('A', contrast.run)
    }
    indices = [catalog.image_ids.index(delta.image_id) for delta in contrast.images]
    max_images = MAX_IMAGES_PER_CONTRAST if len(comparison.contrasts) <= 3 else 1
    for index in [index for index in indices if catalog.image_paths[index]][:max_images]:
        try:
            images = [EmbeddedImage(renderers[name].draw(index), name) for name in renderers]
        except InputError as error:
            yield f'Not shown: {error}'
        else:
            yield renderers['A'].names[index]
            yield from images
