"""Overlays of ground truth, true positives and false positives on the dataset's images."""

import io
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..evaluation.curves import FALSE_POSITIVE, TRUE_POSITIVE
from ..evaluation.result import Result
from ..formats.image_index import get_image_names
from ..formats.ownership import InputFiles, OutputDirectory, check_no_inputs, write_files
from ..structures.records import Catalog, Records
from ..utils.arrays import Array, FloatArray
from ..utils.errors import InputError
from ..utils.fileio import read_bytes, sanitize_relative_path
from ..utils.sorting import Groups
from ..utils.text import sanitize_text

# `signatures.is_overlay` depends on the order of these colors and on the legend's layout.
COLORS = {
    'ground truth': (40, 130, 255),
    'true positive': (0, 220, 0),
    'false positive': (255, 30, 30),
    'missed': (255, 210, 0),
    'ignored': (160, 160, 160),
}
CATEGORIES_BY_STATUS = {TRUE_POSITIVE: 'true positive', FALSE_POSITIVE: 'false positive'}
MAX_LOW_SCORE_DETECTIONS = 10  # per image; true positives are drawn beyond this limit
MAX_COORDINATE = 1e5  # rasterizing the unclipped box of a diverged model can take minutes


class OverlayRenderer:
    """Draws a result on its images. Detections below the best-F1 threshold are thin and unlabeled.

    Args:
        result: The evaluation to draw.

    Attributes:
        names: The name of each image.
        paths: The file of each image, if it is known.

    Raises:
        InputError: If no image has a known file.
    """

    def __init__(self, result: Result) -> None:
        catalog = result.ground_truth.catalog
        if not any(catalog.image_paths):
            raise InputError(
                'no image files were found to draw overlays on. Set `images` to their directory, '
                "or in mmdet keep img_path in PackDetInputs' meta_keys."
            )
        self.names, self.paths = get_image_names(catalog), catalog.image_paths
        self._result, self._threshold = result, result.metrics['best_f1_threshold']
        self._gt_groups = result.ground_truth.group_by_image()
        self._detection_groups = result.detections.group_by_image()

    def rank_images_by_errors(self) -> list[int]:
        """Rank the images by false positives plus false negatives at the best-F1 threshold.

        Returns:
            The indices of the images that have a file, by descending error count.
        """
        matches, detections = self._result.match_result, self._result.detections
        is_kept = detections.score >= self._threshold
        tp_counts, fp_counts, gt_counts = (
            np.bincount(image_indices, minlength=len(self.names))
            for image_indices in (
                detections.image[is_kept & (matches.status == TRUE_POSITIVE)],
                detections.image[is_kept & (matches.status == FALSE_POSITIVE)],
                self._result.ground_truth.image[matches.gt_valid[0]],
            )
        )
        order = np.argsort(-(fp_counts + (gt_counts - tp_counts).clip(0)), kind='stable')
        return [index for index in order.tolist() if self.paths[index]]

    def draw(self, image_index: int, content: bytes | None = None) -> Image.Image:
        """Draw the overlay of one image.

        Args:
            image_index: The image's index in the catalog.
            content: The encoded image. The default is to read its file from the local disk.

        Returns:
            The RGB image, with a legend below it.

        Raises:
            InputError: If the image cannot be read.
        """
        image = _load_image(self.paths[image_index] or '', content)
        line_width = max(2, round(max(image.size) / 400))
        drawer, font = ImageDraw.Draw(image), _load_font(max(11, 5 * line_width))
        self._draw_ground_truth(drawer, image_index, line_width)
        self._draw_detections(drawer, image_index, line_width, font)
        name = sanitize_text(self.names[image_index])
        return _append_legend(image, f'{name}   (thin: score < {self._threshold:.3g})', font)

    def write(self, output_directory: Path) -> list[Path]:
        """Write the overlay of each image that has a file.

        Args:
            output_directory: The directory for the JPEG files.

        Returns:
            The written paths, by descending error count.
        """
        indices = self.rank_images_by_errors()
        names = [str(sanitize_relative_path(f'{self.names[index]}.jpg')) for index in indices]

        def encode_overlays() -> Iterator[tuple[str, bytes]]:
            for index, name in zip(indices, names, strict=True):
                buffer = io.BytesIO()
                self.draw(index).save(buffer, 'jpeg', quality=92, subsampling=0)
                yield name, buffer.getvalue()

        write_files(output_directory, encode_overlays(), InputFiles(self._result.inputs))
        return [output_directory / name for name in names]

    def _draw_ground_truth(
        self, drawer: ImageDraw.ImageDraw, image_index: int, line_width: int
    ) -> None:
        matches = self._result.match_result
        for row in _get_image_rows(self._gt_groups, image_index):
            if not matches.gt_valid[0][row]:
                category = 'ignored'
            else:
                category = 'ground truth' if matches.gt_matched[row] else 'missed'
            outline = _compute_outline(self._result.ground_truth, row)
            drawer.line(outline.ravel().tolist(), COLORS[category], line_width, joint='curve')

    def _draw_detections(
        self, drawer: ImageDraw.ImageDraw, image_index: int, line_width: int, font: Any
    ) -> None:
        detections, class_names = self._result.detections, self._result.class_names
        rows = _get_image_rows(self._detection_groups, image_index)
        rows = rows[np.argsort(-detections.score[rows], kind='stable')]
        status = self._result.match_result.status[rows]
        is_low_score = detections.score[rows] < self._threshold
        is_drawn = (status == TRUE_POSITIVE) | (is_low_score.cumsum() <= MAX_LOW_SCORE_DETECTIONS)
        for rank in np.flatnonzero(is_drawn)[::-1]:  # the highest score is drawn on top
            row, color = rows[rank], COLORS[CATEGORIES_BY_STATUS.get(status[rank], 'ignored')]
            outline = _compute_outline(detections, row)
            width = 1 if is_low_score[rank] else line_width
            drawer.line(outline.ravel().tolist(), color, width, joint='curve')
            if is_low_score[rank]:
                continue
            label = f'{detections.score[row]:.2f}'
            if len(class_names) > 1:
                label = f'{sanitize_text(class_names[detections.label[row]])} {label}'
            left, top = outline.min(axis=0)
            origin = (max(left, 0), max(top - font.size - 1, 0))
            drawer.rectangle(drawer.textbbox(origin, label, font), color)
            drawer.text(origin, label, 'black', font)


def check_overlay_directory(directory: Path, catalog: Catalog, inputs: InputFiles) -> None:
    """Check that overlays can be written without modifying a user's files.

    Args:
        directory: The output directory of the overlays.
        catalog: The images to draw.
        inputs: The input files of the running command.

    Raises:
        InputError: If an overlay would replace a user's file or share a directory with an input.
    """
    names = [
        sanitize_relative_path(f'{name}.jpg')
        for name, path in zip(get_image_names(catalog), catalog.image_paths, strict=False)
        if path
    ]
    OutputDirectory(directory, inputs).check_names(map(str, names))
    check_no_inputs({directory / name.parent for name in names}, inputs)


def _get_image_rows(groups: Groups, image_index: int) -> Array:
    rows, offsets = groups
    return rows[offsets[image_index] : offsets[image_index + 1]]


def _load_image(path: str, content: bytes | None) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content or read_bytes(Path(path))))
        return ImageOps.exif_transpose(image).convert('RGB')
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f'{path}: cannot be read as an image: {error}') from None


@cache
def _load_font(size: int) -> Any:
    return ImageFont.load_default(size)


def _compute_outline(records: Records, row: int) -> FloatArray:
    """Return the (N, 2) xy vertices of a closed polyline along one box or ellipse."""
    if records.ellipses is None:
        x, y, w, h = records.boxes[row]
        vertices = np.array([[x, y], [x + w, y], [x + w, y + h], [x, y + h], [x, y]])
    else:
        first_radius, second_radius, rotation, x, y = records.ellipses[row]
        angles = np.linspace(0, 2 * np.pi, 73)
        offsets = first_radius * np.cos(angles) + 1j * second_radius * np.sin(angles)
        offsets *= np.exp(1j * rotation)
        vertices = np.column_stack([x + offsets.real, y + offsets.imag])
    return vertices.clip(-MAX_COORDINATE, MAX_COORDINATE)


def _append_legend(image: Image.Image, caption: str, font: Any) -> Image.Image:
    """Return `image` with the color legend and `caption` below it, widened to fit the legend."""
    line_height = int(font.size) + 5
    offsets = np.cumsum([4, *(font.getlength(f'{category}    ') for category in COLORS)])
    size = (max(image.width, int(offsets[-1])), image.height + 2 * line_height + 4)
    output = Image.new('RGB', size)
    output.paste(image)
    drawer = ImageDraw.Draw(output)
    for x, (category, color) in zip(offsets, COLORS.items(), strict=False):
        drawer.text((x, image.height + 3), category, color, font)
    drawer.text((4, image.height + 3 + line_height), caption, 'white', font)
    return output
