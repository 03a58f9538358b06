"""Rendering of the mmdet config for a ported model."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, StrictUndefined

from ..datasets.transforms import META_KEYS
from ..models.yolo.recipes import ResizeConfig
from ..utils.text import sanitize_text

_LINE_LENGTH = 100
_SETTING_COMMENTS = {
    'anchors': 'width and height, in input pixels',
    'masks': 'anchor indices per output level',
    'conf_thr': 'threshold on objectness',
    'score_thr': 'threshold on class probability',
    'score_floor': 'threshold on the score: objectness times class probability',
}
# `signatures.is_port_file` identifies a generated config by its second line.
_TEMPLATE = """\
# {{ source_name | literal }}, ported with the {{ recipe }} recipe.
# The layers and weights are in model.pth. Run: detcurves test config.py model.pth
custom_imports = dict(imports=['detcurves_mm'])
default_scope = 'mmdet'

model = dict(
    type='PortedYOLO',
    backbone=dict(type='PortedNetwork'),
    bbox_head=dict(
        type='PortedYOLOHead',
{{ head | settings }}
    ),
    test_cfg=dict(
{{ test_cfg | settings }}
    ),
)

{% if data.class_names %}
classes = (
{{ data.class_names | strings }}
)
{% endif %}
ann_file = {{ data.annotation_path | literal }}
test_pipeline = [
    dict(type='LoadImageFromFile'),
    {{ resize.transform | literal }},
    dict(
        type='PackDetInputs',
        meta_keys={{ meta_keys | literal }},
    ),
]
test_dataloader = dict(
    batch_size={{ resize.batch_size | literal }},
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
{% if resize.is_rect %}
    batch_sampler=dict(type='RectBatchSampler'),
{% endif %}
    dataset=dict(
        type='AnnotatedImages',
        ann_file=ann_file,
{% if data.image_directory %}
        data_prefix=dict(img={{ data.image_directory | literal }}),
{% endif %}
{% if data.class_names %}
        metainfo=dict(classes=classes),
{% else %}
        num_classes={{ data.class_count | literal }},
{% endif %}
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_evaluator = dict(type='DetCurvesMetric', protocol={{ data.protocol | literal }}
{%- if data.is_read_by_metric %}, ann_file=ann_file{% endif %})
test_cfg = dict(type='TestLoop')

default_hooks = dict(visualization=dict(type='DetVisualizationHook'))
visualizer = dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
"""


@dataclass(frozen=True)
class DataConfig:
    """The test dataset of a generated config, and its evaluation protocol."""

    annotation_path: str | None
    image_directory: str | None
    class_names: Sequence[str]  # empty if the annotations supply them at test time
    class_count: int
    protocol: str
    is_read_by_metric: bool  # If True, the metric reads the annotation file, not the dataset.


def render_config(
    source_name: str,
    recipe: str,
    head: Mapping[str, Any],
    test_cfg: Mapping[str, Any],
    resize: ResizeConfig,
    data: DataConfig,
) -> str:
    """Render the config.py of a ported model.

    Args:
        source_name: The name of the original model file, for the header comment.
        recipe: The name of the recipe, for the header comment.
        head: The arguments of `PortedYOLOHead`.
        test_cfg: The post-processing settings.
        resize: The resize transform and the batching.
        data: The test dataset.

    Returns:
        Python source code, in which all user-provided text is an escaped string literal.
    """
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        literal=_format_literal, settings=_format_settings, strings=_format_strings
    )
    source = environment.from_string(_TEMPLATE).render(
        source_name=sanitize_text(source_name),
        recipe=recipe,
        head=head,
        test_cfg=test_cfg,
        resize=resize,
        data=data,
        meta_keys=META_KEYS,
    )
    # mmengine substitutes {{...}} before it parses a config. Braces occur only in string literals.
    return source.replace('{', r'\x7b')


def _format_strings(strings: Sequence[str]) -> str:
    """Format the items of a tuple literal, with line breaks only between items."""
    text = ' '.join(f'{string!r},'.replace(' ', '\0') for string in strings)
    lines = textwrap.wrap(text, _LINE_LENGTH - 4, break_long_words=False, break_on_hyphens=False)
    return '\n'.join(f'    {line}' for line in lines).replace('\0', ' ')


def _format_settings(settings: Mapping[str, Any]) -> str:
    """Format one keyword argument per line. A list that does not fit has three items per line."""
    lines = []
    for key, value in settings.items():
        comment = f'  # {_SETTING_COMMENTS[key]}' if key in _SETTING_COMMENTS else ''
        line = f'        {key}={_format_literal(value)},{comment}'
        if len(line) <= _LINE_LENGTH:
            lines.append(line)
            continue
        lines.append(f'        {key}=[{comment}')
        for offset in range(0, len(value), 3):
            lines.append(f'            {_format_literal(value[offset : offset + 3])[1:-1]},')
        lines.append('        ],')
    return '\n'.join(lines)


def _format_literal(value: Any) -> str:
    """Format `value` in mmdet's config style. Integral floats in a tuple become integers."""
    if isinstance(value, Mapping):
        return f'dict({", ".join(f"{key}={_format_literal(item)}" for key, item in value.items())})'
    if isinstance(value, list):
        return f'[{", ".join(map(_format_literal, value))}]'
    if isinstance(value, tuple):
        value = tuple(
            int(item) if isinstance(item, float) and item.is_integer() else item for item in value
        )
    return repr(value)
