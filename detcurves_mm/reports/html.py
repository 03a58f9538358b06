"""The structure and rendering of a self-contained HTML page."""

import base64
import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from ..utils.errors import Finding
from ..utils.text import sanitize_text
from ..visualization.plotly_charts import Chart, CurveCharts
from .tables import Table, format_cell

ASSET_DIRECTORY = Path(__file__).with_name('assets')
MAX_IMAGE_SIZE, MAX_IMAGE_BYTES = 800, 150_000


@dataclass(frozen=True)
class EmbeddedImage:
    """An image and its caption."""

    image: Image.Image
    caption: str

    def encode_data_url(self) -> str:
        """Encode the image as JPEG, downscaled to `MAX_IMAGE_SIZE` pixels and `MAX_IMAGE_BYTES`."""
        thumbnail, max_size = self.image.convert('RGB'), MAX_IMAGE_SIZE
        while True:
            thumbnail.thumbnail((max_size, max_size))
            thumbnail.save(buffer := io.BytesIO(), 'jpeg', quality=70, subsampling=0)
            if buffer.tell() <= MAX_IMAGE_BYTES:
                return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'
            max_size = int(0.85 * max(thumbnail.size))


Block = str | Table | Chart | CurveCharts | EmbeddedImage


@dataclass(frozen=True)
class Section:
    """A titled list of blocks. A string is a paragraph; adjacent charts and images share a row."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """An HTML report. All strings are plain text, which is escaped on rendering.

    Attributes:
        title: The document's title and first heading.
        summary: The conclusion, in one or two sentences.
        sections: The content below the header.
        metric_tiles: Formatted values by label, shown prominently in the header.
        findings: The warnings in the header.
    """

    title: str
    summary: str
    sections: Sequence[Section]
    metric_tiles: Mapping[str, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()

    def encode(self) -> bytes:
        """Render the page as UTF-8, with all scripts, styles and images inline."""
        from plotly.offline import get_plotlyjs

        scripts = [get_plotlyjs(), (ASSET_DIRECTORY / 'page.js').read_text('utf-8')]
        environment = Environment(
            loader=FileSystemLoader(ASSET_DIRECTORY),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.policies['json.dumps_function'] = _dump_json
        environment.filters.update(
            format_cell=format_cell, sanitize=sanitize_text, hash_script=_hash_script
        )
        html = environment.get_template('page.html').render(page=self, scripts=scripts)
        return html.encode(errors='replace')  # file names may contain lone surrogates


def _dump_json(value: object, **_: object) -> str:
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist()).decode()


def _hash_script(script: str) -> str:
    """Return the base64 SHA-256 digest that allows `script` in a content security policy."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
