"""The reader and writer of DiscROC.txt and ContROC.txt, the output of the FDDB evaluator."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..evaluation.protocols.base import CONTINUOUS_CURVE
from ..evaluation.result import Result
from ..utils.arrays import FloatArray
from ..utils.errors import InputError
from ..utils.fileio import PathLike
from .text_table import Rows, TextFile

_ROW_FORMAT = '`rate false_positives [threshold]`'


@dataclass(frozen=True, eq=False)
class PublishedCurve:
    """An FDDB ROC curve.

    Attributes:
        name: The legend label.
        is_continuous: True for the continuous score, and False for the discrete score.
        false_positives: (P,) false-positive counts, in ascending order.
        true_positive_rate: (P,) true-positive rates.
        path: The absolute path of the source file, if any.
    """

    name: str
    is_continuous: bool
    false_positives: FloatArray
    true_positive_rate: FloatArray
    path: Path | None = None


def encode_roc(result: Result, is_continuous: bool) -> bytes:
    """Encode an ROC file as the FDDB evaluator does.

    Args:
        result: An evaluation under the `fddb` protocol.
        is_continuous: True for ContROC.txt, and False for DiscROC.txt.

    Returns:
        One line per score threshold, in ascending order, with six significant digits.
    """
    curve = result.other_curves[CONTINUOUS_CURVE] if is_continuous else result.curve
    rows = list(zip(curve.recall.tolist(), curve.fp.tolist(), curve.score.tolist(), strict=True))
    # For an image without detections, the evaluator adds the threshold DBL_MAX.
    if len(np.unique(result.detections.image)) < curve.image_count:
        rows.insert(0, (0.0, 0, sys.float_info.max))
    if is_continuous:
        return b''.join(b'%g %d\n' % row[:2] for row in reversed(rows))
    return b''.join(b'%g %d %g\n' % row for row in reversed(rows))


def read_published_curve(source: PathLike) -> PublishedCurve:
    """Read an ROC file.

    Args:
        source: `FILE` or `NAME=FILE`.

    Returns:
        The curve. Its type follows from the file name, or else from the column count.
    """
    name, _, path_text = str(source).partition('=')
    if not path_text or Path(source).exists():
        name, path_text = '', str(source)
    path = Path(path_text)
    file, rows = TextFile(path), Rows()
    start = next((i for i, line in enumerate(file.lines) if line[0] in '0123456789.'), None)
    if start is None:
        raise InputError(f'{path}: contains no rows of {_ROW_FORMAT}')
    rows.add_lines(file, start, len(file.lines))
    table = rows.parse_table(max_magnitude=sys.float_info.max)
    if table.shape[1] not in (2, 3):
        rows.raise_error(0, f'expected {_ROW_FORMAT}, got {table.shape[1]} columns')
    rate, false_positives = table[:, 0], table[:, 1]
    if (is_invalid := (rate < 0) | (rate > 1) | (false_positives < 0)).any():
        cause = 'expected a rate in [0, 1] and a non-negative false-positive count'
        rows.raise_error(int(is_invalid.argmax()), cause)
    stem = path.name.removesuffix('.gz').rpartition('.')[0] or path.name
    is_continuous = table.shape[1] == 2
    if match := re.search(r'[-_ ]*(disc|cont)[-_ ]*roc', stem, re.IGNORECASE):
        stem, is_continuous = stem.replace(match[0], ''), match[1].lower() == 'cont'
    name = name or stem or path.resolve().parent.name
    order = np.lexsort((rate, false_positives))
    return PublishedCurve(name, is_continuous, false_positives[order], rate[order], path.absolute())
