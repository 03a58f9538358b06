"""Content signatures of this package's output, for files that no manifest lists.

Earlier releases wrote no manifest, and neither do `port` and mmdet's part of `demo`. A file name
alone is never a signature.
"""

import io
import json
import re
import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

RECORD_FILES = ('detections.json', 'detections.txt', 'ground_truth.txt', 'image_sizes.txt')
# The keys that identify each index file, and the plots that were always written with it.
_INDEX_KEYS = {
    'metrics.json': {'protocol', 'iou_thr', 'max_fppi', 'metrics', 'counts', 'per_class'},
    'comparison.json': {'verdict', 'delta', 'runs', 'contrasts'},
    'explanation.json': {'start', 'end', 'gap', 'steps'},
}
_PLOTS = {
    'metrics.json': ('roc', 'pr', 'f1', 'curves', 'history'),
    'comparison.json': ('roc', 'pr'),
    'explanation.json': ('waterfall',),
}
_PROTOCOL_PLOTS = {'fddb': ('roc_discrete', 'roc_continuous'), 'wider': ('pr_subsets',)}
_JSON_PREFIXES = {
    'curves.json': b'{"format_version":1,"iou_thr":',
    'history.json': b'{"format_version":1,"unit":',
}
_PAGE_PREFIX = (
    b'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    b'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data: blob:'
)
# 8-bit RGB, then 200 DPI as the only metadata, then zlib's header for compression level 1.
_PLOT_HEADER = re.compile(
    rb'\x89PNG\r\n\x1a\n.{4}IHDR.{8}\x08\x02.{11}pHYs(\x00\x00\x1e\xc2){2}.{9}IDAT\x78\x01',
    re.DOTALL,
)
_PANEL_WIDTH = 1130  # pixels


def find_released_files(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that a release without manifests wrote."""
    names = {
        name
        for name, prefix in _JSON_PREFIXES.items()
        if _read_content(directory / name, len(prefix)) == prefix
    }
    for index_name, keys in _INDEX_KEYS.items():
        if not (index := _load_index(directory / index_name, keys)):
            continue
        names.add(index_name)
        plots = list(_PLOTS[index_name])
        if index_name == 'metrics.json':
            plots += _PROTOCOL_PLOTS.get(str(index['protocol']), ())
            if 'diagnosis' in index:
                plots.append('diagnosis')
            if index['protocol'] == 'fddb':
                names |= _find_roc_files(directory, index['counts'])
        names |= {f'{plot}.png' for plot in plots if _is_plot(directory / f'{plot}.png')}
        if _is_page(directory / 'report.html'):
            names.add('report.html')
    record_names = {name for name in RECORD_FILES if _read_content(directory / name, 1)}
    is_in_work_dir = 'detcurves' in directory.absolute().parts[-3:-1]
    is_run = 'metrics.json' in names or is_in_work_dir
    if is_run and len(record_names) > 2 and 'detections.txt' in record_names:
        # The encoder writes no whitespace, unlike `json.dump`.
        head = _read_content(directory / 'detections.json', 64)
        if re.match(rb'\[\]|\[\{"image_id":\S', head):
            names |= record_names
        elif is_in_work_dir:
            names |= record_names - {'detections.json'}
    return names


def is_overlay(path: Path) -> bool:
    """Return whether `path` is a JPEG file with an overlay's encoding and color legend."""
    if path.suffix != '.jpg':
        return False
    from PIL import Image
    from PIL.JpegImagePlugin import JpegImageFile

    Image.new('RGB', (8, 8)).save(reference := io.BytesIO(), 'jpeg', quality=92, subsampling=0)
    reference.seek(0)
    with suppress(OSError, SyntaxError, ValueError), JpegImageFile(path) as image:
        if image.quantization != JpegImageFile(reference).quantization:
            return False
        width, height = image.size
        for font_size in 11, *range(15, 5 * (max(image.size) // 400 + 2), 5):
            line_height = font_size + 5
            top = height - 2 * line_height - 4
            if top > 0 and font_size == max(11, 5 * round(max(width, top) / 400)):
                legend = image.crop((0, top + 3, width, top + 3 + line_height)).convert('RGB')
                if _is_overlay_legend(np.asarray(legend).astype(np.int16)):
                    return True
    return False


def is_port_file(path: Path) -> bool:
    """Return whether `path` is a checkpoint or a config, possibly edited, from `port`."""
    if path.suffix == '.py':
        return b'\n# The layers and weights are in model.pth. Run: detcurves' in _read_content(path)
    return b'backbone.description' in _read_checkpoint_pickle(path)


def is_demo_file(path: Path) -> bool:
    """Return whether mmdet wrote `path` in a demo: a config, a checkpoint or last_checkpoint."""
    if path.name == 'last_checkpoint':
        name = Path(_read_content(path, 4096).decode(errors='replace').strip()).name
        if not re.fullmatch(r'epoch_\d+\.pth', name):
            return False
        checkpoint = path.with_name(name)
        return is_demo_file(
            checkpoint if checkpoint.exists() else path.with_name('demo_yolox_shapes.py')
        )
    if path.suffix == '.py':
        content = _read_content(path)
        return b"'triangle'" in content and b'\nwork_dir = ' in content and b'#' not in content
    return b'demo_yolox_shapes' in _read_checkpoint_pickle(path)


def _read_content(path: Path, size: int = -1) -> bytes:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open('rb') as file:
                return file.read(size)
    return b''


def _read_checkpoint_pickle(path: Path) -> bytes:
    if _read_content(path, 2) == b'PK':
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith('/data.pkl'):
                    return archive.read(name)
    return b''


def _load_index(path: Path, keys: set[str]) -> dict[str, Any] | None:
    """Return the JSON object in `path`, if it has `keys` and exactly this package's formatting."""
    prefix = b'{\n  "format_version": 1,\n'
    if _read_content(path, len(prefix)) == prefix:
        with suppress(ValueError):
            index = json.loads(content := _read_content(path))
            if keys <= index.keys() and content == f'{json.dumps(index, indent=2)}\n'.encode():
                return index
    return None


def _is_page(path: Path) -> bool:
    content = _read_content(path)
    return content.startswith(_PAGE_PREFIX) and content.rstrip().endswith(b'</body>\n</html>')


def _is_plot(path: Path) -> bool:
    content = _read_content(path)
    if not _PLOT_HEADER.match(content) or content[-8:-4] != b'IEND':
        return False
    [width] = struct.unpack_from('>I', content, 16)
    return (width + 1) % _PANEL_WIDTH <= 1  # matplotlib may round the width down


def _find_roc_files(directory: Path, counts: dict[str, int]) -> set[str]:
    """Return the FDDB ROC files that agree with the totals in `counts`."""
    discrete, continuous = (
        [line.split() for line in _read_content(directory / name).splitlines()]
        for name in ('DiscROC.txt', 'ContROC.txt')
    )
    totals = b'%g %d' % (counts['tp'] / max(counts['ground_truth'], 1), counts['fp'])
    if not discrete or discrete[0][:2] != totals.split():
        return set()
    if [row[1:] for row in continuous] != [row[1:2] for row in discrete]:
        return {'DiscROC.txt'}
    return {'DiscROC.txt', 'ContROC.txt'}


def _is_overlay_legend(pixels: Any) -> bool:
    """Return whether (H, W, 3) `pixels` are blue, green, red, then yellow text on black."""
    red, green, blue = np.moveaxis(pixels, 2, 0)
    masks = (
        blue - red > 90,
        green - np.maximum(red, blue) > 90,
        red - np.maximum(green, blue) > 90,
        np.minimum(red, green) - blue > 90,
    )
    if np.median(pixels) > 16 or not all(mask.any() for mask in masks):
        return False
    centers = [float(np.median(np.nonzero(mask)[1])) for mask in masks]
    return centers == sorted(centers)
