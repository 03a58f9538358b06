"""Architecture tests: the layer order, lazy imports, and the isolation of protocols and numba."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import detcurves_mm
from detcurves_mm.evaluation.protocols.registry import get_protocol_names
from tests.support.cases import make_grid_case

PACKAGE_DIRECTORY = Path(detcurves_mm.__file__).parent
LAYERS = [
    *('utils', 'structures', 'ops', 'evaluation', 'formats', 'analysis'),
    *('visualization', 'reports', 'compat', 'models', 'datasets', 'converters'),
    *('engine', 'apis', 'cli'),
]
LOWEST_LAYER_BY_LIBRARY = {
    'msgspec': 'formats',
    'matplotlib': 'visualization',
    'plotly': 'visualization',
    'jinja2': 'reports',
    'mmengine': 'compat',
    'cv2': 'models',
    'mmcv': 'apis',
    'mmdet': 'apis',
}


@pytest.fixture(scope='module')
def syntax_trees():
    """Return the syntax tree of every module, by its path relative to the package."""
    trees = {
        path.relative_to(PACKAGE_DIRECTORY): ast.parse(path.read_text())
        for path in PACKAGE_DIRECTORY.rglob('*.py')
    }
    assert len(trees) > 30
    return trees


def iterate_imports(module_path, tree):
    """Yield the absolute name of every import of a module, split at the dots."""
    package = ['detcurves_mm', *module_path.parent.parts]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split('.') for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split('.') if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def find_protocol_name_comparisons(tree):
    """Return the line numbers of the comparisons and `match` statements on a protocol's name."""
    protocol_names = get_protocol_names()

    def is_name_attribute(node):
        is_name = isinstance(node, ast.Attribute) and node.attr == 'name'
        return is_name and 'protocol' in ast.unparse(node.value).lower()

    def is_protocol_variable(node):
        return ast.unparse(node).endswith(('protocol', 'protocol_name'))

    line_numbers = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        has_name_literal = any(
            isinstance(child, ast.Constant) and child.value in protocol_names
            for operand in operands
            for child in ast.walk(operand)
        )
        if any(map(is_name_attribute, operands)) or (
            has_name_literal and any(map(is_protocol_variable, operands))
        ):
            line_numbers.append(node.lineno)
    return line_numbers


def test_imports_follow_layer_order(syntax_trees):
    for module_path, tree in syntax_trees.items():
        if len(module_path.parts) == 1:
            continue  # The package's __init__.py and __main__.py belong to no layer.
        layer_index = LAYERS.index(module_path.parts[0])
        for name_parts in iterate_imports(module_path, tree):
            if name_parts[0] != 'detcurves_mm':
                required_layer = LOWEST_LAYER_BY_LIBRARY.get(name_parts[0], 'utils')
            elif name_parts[1] in LAYERS:
                required_layer = name_parts[1]
            else:
                required_layer = 'apis'  # The import is a top-level public name.
            assert LAYERS.index(required_layer) <= layer_index, (
                f'{module_path} imports {".".join(name_parts)}'
            )


def test_only_jit_module_imports_numba(syntax_trees):
    importers = {
        module_path.as_posix()
        for module_path, tree in syntax_trees.items()
        for name_parts in iterate_imports(module_path, tree)
        if name_parts[0] == 'numba'
    }
    assert importers == {'utils/jit.py'}


def test_protocol_names_are_compared_only_in_protocols_package(syntax_trees):
    violations = [
        f'{module_path}:{line_number}'
        for module_path, tree in syntax_trees.items()
        if not module_path.is_relative_to('evaluation/protocols')
        for line_number in find_protocol_name_comparisons(tree)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ('source', 'expected_lines'),
    [
        ('result.protocol.name == requested_name', [1]),
        ("protocol.name not in ('voc07', 'voc12')", [1]),
        ("self._protocol != 'coco'", [1]),
        ('match protocol.name:\n    case _: pass', [1]),
        ("file_format == 'coco'", []),
        ('protocol is None', []),
    ],
)
def test_find_protocol_name_comparisons(source, expected_lines):
    assert find_protocol_name_comparisons(ast.parse(source)) == expected_lines


@pytest.mark.parametrize(
    ('code', 'forbidden_modules'),
    [
        ('import detcurves_mm', {'torch', 'numpy', 'mmengine'}),
        (
            'from detcurves_mm.cli.main import main; assert main(["eval", *sys.argv[1:]]) == 0',
            {'mmdet', 'mmcv', 'mmengine', 'matplotlib', 'plotly', 'jinja2', 'torch'},
        ),
        (
            'import mmengine, detcurves_mm; assert "DetCurvesMetric" in mmengine.METRICS',
            {'mmdet'},
        ),
    ],
    ids=['import', 'eval', 'registration'],
)
def test_unused_dependencies_are_not_imported(code, forbidden_modules, tmp_path):
    script = f'import sys; {code}; print("loaded:", sorted({forbidden_modules} & set(sys.modules)))'
    command = [sys.executable, '-c', script, *make_grid_case(1).write(tmp_path)]
    process = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=PACKAGE_DIRECTORY.parent
    )
    assert process.stdout.endswith('loaded: []\n')
