"""The output files of an evaluation: JSON, plots, the HTML report and the records."""

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..analysis.diagnosis import Diagnosis, diagnose, format_metrics_json
from ..analysis.faults.attribution import add_pipeline_findings
from ..evaluation.curves import Curve
from ..evaluation.protocols.base import CONTINUOUS_CURVE, Protocol
from ..evaluation.result import FORMAT_VERSION, Result
from ..formats import coco, fddb
from ..formats.dataset_layout import GROUND_TRUTH_FILE, IMAGE_SIZES_FILE
from ..formats.fddb_roc import PublishedCurve, encode_roc, read_published_curve
from ..formats.image_index import encode_image_sizes
from ..formats.ownership import InputFiles, OutputDirectory
from ..formats.staging import stage_files
from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array
from ..utils.errors import InputError
from ..utils.fileio import PathLike, write_atomic
from ..visualization import curve_plots
from ..visualization.curve_plots import PlotSource
from ..visualization.diagnosis_plots import plot_diagnosis
from ..visualization.render_process import RenderProcess, render_plot
from .evaluation import build_evaluation_page

METRICS_FILE, HTML_REPORT_FILE = 'metrics.json', 'report.html'
COMMON_FILES = (METRICS_FILE, 'curves.json', 'roc.png', 'pr.png', 'f1.png')  # for every protocol
FDDB_FILES = ('DiscROC.txt', 'ContROC.txt', 'roc_discrete.png', 'roc_continuous.png')
# Every file that an evaluation may write. A rerun removes those that it does not write again.
REPORT_FILE_NAMES = (
    *COMMON_FILES,
    *FDDB_FILES,
    *(HTML_REPORT_FILE, 'curves.png', 'diagnosis.png', 'pr_subsets.png'),
)
RUN_FILE_NAMES = (
    *REPORT_FILE_NAMES,
    *('history.png', 'detections.json', 'detections.txt', GROUND_TRUTH_FILE, IMAGE_SIZES_FILE),
)
WriteGuard = Callable[[Path], AbstractContextManager[Any]]
DataT = TypeVar('DataT')


class ReportWriter:
    """Writes the files of one evaluation, each atomically.

    Args:
        directory: The directory for the files.
        guard: Takes a file's path and returns a context manager that wraps its generation.
            Training uses one that logs and suppresses errors.
        render_process: The subprocess that renders the plots. The default is this process.

    Attributes:
        plots: The (H, W, 3) uint8 RGB pixels of each rendered plot, by file stem.
        written_files: The names of the files that were written successfully.
        metrics_json: The content of metrics.json, even if writing it failed.
        is_disk_full: Whether a write failed for lack of space.
    """

    def __init__(
        self,
        directory: Path,
        guard: WriteGuard = nullcontext,
        render_process: RenderProcess | None = None,
    ) -> None:
        self._directory, self._guard = directory, guard
        self._render = render_process.render if render_process else render_plot
        self.plots: dict[str, Array] = {}
        self.written_files: list[str] = []
        self.metrics_json = b''
        self.is_disk_full = False

    def add_result(
        self,
        result: Result,
        published: Sequence[PublishedCurve] = (),
        diagnosis: Diagnosis | None = None,
    ) -> None:
        """Write the files of `add_metrics` and `add_plots`."""
        self.add_metrics(result, diagnosis)
        self.add_plots(result, published, diagnosis)

    def add_metrics(self, result: Result, diagnosis: Diagnosis | None) -> None:
        """Write metrics.json, curves.json and, if `result` has FDDB's curves, their ROC files."""
        self.metrics_json = format_metrics_json(result, diagnosis).encode()
        self._write_file(METRICS_FILE, lambda: [self.metrics_json])
        self._write_file('curves.json', lambda: [_encode_curves(result)])
        if CONTINUOUS_CURVE in result.other_curves:
            self._write_file('DiscROC.txt', lambda: [encode_roc(result, is_continuous=False)])
            self._write_file('ContROC.txt', lambda: [encode_roc(result, is_continuous=True)])

    def add_plots(
        self, result: PlotSource, published: Sequence[PublishedCurve], diagnosis: Diagnosis | None
    ) -> None:
        """Write the plots of `result` with the `published` FDDB curves, and that of `diagnosis`."""
        face_plot_functions = curve_plots.get_face_plot_functions(result, published)
        for name, plot_function in (curve_plots.PLOT_FUNCTIONS | face_plot_functions).items():
            self.add_plot(name, plot_function, result)
        if diagnosis:
            self.add_plot('diagnosis', plot_diagnosis, diagnosis)

    def add_page(self, result: Result, diagnosis: Diagnosis | None = None) -> None:
        """Write report.html. If `diagnosis` is None, it is computed from `result`."""
        self._write_file(
            HTML_REPORT_FILE,
            lambda: [build_evaluation_page(result, diagnosis or diagnose(result)).encode()],
        )

    def add_plot(self, name: str, plot_function: Callable[[DataT], Array], data: DataT) -> None:
        """Write `plot_function(data)` to `name`.png, and keep its pixels in `plots`."""

        def encode_plot() -> list[bytes]:
            plot = self._render(plot_function, data)
            self.plots[name] = plot.pixels
            return [plot.png]

        self._write_file(f'{name}.png', encode_plot)

    def add_records(self, ground_truth: GroundTruth, detections: Detections) -> None:
        """Write the detections and, if they are known, the ground truth and the image sizes."""
        self._write_file('detections.json', lambda: coco.encode_detections(detections))
        self._write_file('detections.txt', lambda: fddb.encode_detections(detections))
        if ground_truth.is_annotated:
            self._write_file(GROUND_TRUTH_FILE, lambda: fddb.encode_ground_truth(ground_truth))
        if any(ground_truth.catalog.image_sizes):
            self._write_file(IMAGE_SIZES_FILE, lambda: encode_image_sizes(ground_truth.catalog))

    def _write_file(self, name: str, encode_chunks: Callable[[], Iterable[bytes]]) -> None:
        """Encode and write one file inside the guard, which thus also handles encoding errors."""
        path = self._directory / name
        with self._guard(path):
            try:
                write_atomic(path, encode_chunks())
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    self.is_disk_full = True
                raise
            self.written_files.append(name)


def write_report(
    result: Result,
    output_directory: PathLike,
    published: Sequence[PathLike] = (),
    diagnosis: Diagnosis | None = None,
) -> None:
    """Write metrics.json, curves.json, the plots and report.html.

    Args:
        result: The evaluation to report.
        output_directory: The directory for the files. An earlier evaluation's files are replaced.
        published: FDDB ROC files to plot with the curves.
        diagnosis: If given, it is added to metrics.json and plotted.

    Raises:
        InputError: An output file would replace an input or a file that this package did not write.
    """
    curves = read_published_curves(result.protocol, published)
    inputs = InputFiles(result.inputs, [curve.path for curve in curves])
    names = list_report_files(result.protocol, diagnosis is not None)
    OutputDirectory(Path(output_directory), inputs).check_names([*names, HTML_REPORT_FILE])
    result = add_pipeline_findings(result)
    with open_report_writer(Path(output_directory), inputs) as writer:
        writer.add_result(result, curves, diagnosis)
        writer.add_page(result, diagnosis)


def list_report_files(protocol: Protocol, has_diagnosis: bool = False) -> list[str]:
    """Return the names of the files that `ReportWriter.add_result` writes under `protocol`."""
    names = list(COMMON_FILES)
    if protocol.subset_names:
        names.append('pr_subsets.png')
    elif CONTINUOUS_CURVE in protocol.curves:
        names += FDDB_FILES
    if has_diagnosis:
        names.append('diagnosis.png')
    return names


@contextmanager
def open_report_writer(path: Path, inputs: InputFiles | None = None) -> Iterator[ReportWriter]:
    """Yield a writer whose files replace the evaluation in `path` once they are complete."""
    with stage_files(path, REPORT_FILE_NAMES, inputs=inputs) as staging_directory:
        yield ReportWriter(staging_directory)


def read_published_curves(protocol: Protocol, sources: Sequence[PathLike]) -> list[PublishedCurve]:
    """Read published FDDB ROC files.

    Args:
        protocol: The protocol of the result that they are plotted with.
        sources: One or more files, each as `FILE` or `NAME=FILE`.

    Raises:
        InputError: If there are `sources` but `protocol` does not have FDDB's curves.
    """
    if sources and CONTINUOUS_CURVE not in protocol.curves:
        raise InputError(f'`published` curves require the fddb protocol, got {protocol.name!r}')
    if isinstance(sources, str):
        sources = [sources]
    return [read_published_curve(source) for source in sources]


def _encode_curves(result: Result) -> bytes:
    """Encode the content of curves.json."""

    def serialize_curve(curve: Curve) -> dict[str, Any]:
        curve = curve.drop_collinear_points()
        columns = {name: getattr(curve, name).tolist() for name in ('score', 'tp', 'fp')}
        return {'ground_truth': curve.gt_count, **columns}

    return msgspec.json.encode(
        {
            'format_version': FORMAT_VERSION,
            'iou_thr': result.protocol.curve_iou,
            'images': result.curve.image_count,
            'pooled': serialize_curve(result.curve),
            'per_class': {
                name: serialize_curve(curve) for name, curve in result.class_curves.items()
            },
        }
    )
