"""`port`, the configs that ship for ported models, and `explain`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS

import detcurves_mm as dc
from detcurves_mm.apis.ablation import (
    build_ablation_steps,
    get_config_settings,
    get_recipe_settings,
)
from detcurves_mm.apis.demo import get_config_directory
from detcurves_mm.converters.darknet import parse_darknet_cfg
from detcurves_mm.converters.yolov5 import read_yolov5
from detcurves_mm.evaluation.protocols.registry import build_protocol
from detcurves_mm.formats.ownership import MANIFEST_FILE
from detcurves_mm.models.yolo.network import Network
from tests.support.cases import make_random_case
from tests.support.conversion import (
    YOLO_FASTEST,
    load_metrics,
    port_model,
    run_command,
    run_ported_model,
)
from tests.support.darknet import make_seeded_weights, write_small_model
from tests.support.mmdet_helpers import write_coco, write_voc

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')

COCO_ANNOTATIONS = 'data/coco/annotations/instances_val2017.json'
SUBSET_IMAGE_COUNT = 12


@pytest.fixture(scope='module')
def yolo_data(reference_data):
    return reference_data / 'yolo'


@pytest.fixture(scope='module')
def coco_subset(yolo_data, tmp_path_factory):
    """Return the data arguments of `port` for a subset of coco_mini, with reversed categories."""
    content = json.loads((yolo_data / 'coco_mini/instances.json').read_text())
    content['images'] = content['images'][:SUBSET_IMAGE_COUNT]
    image_ids = {image['id'] for image in content['images']}
    content['annotations'] = [row for row in content['annotations'] if row['image_id'] in image_ids]
    content['categories'].reverse()
    path = tmp_path_factory.mktemp('subset') / 'subset.json'
    path.write_text(json.dumps(content))
    return dict(annotations=path, images=yolo_data / 'coco_mini/images')


@pytest.fixture
def small_port(tmp_path, chdir_tmp_path):
    """Port the small darknet model, with three synthetic test images."""
    images = write_coco(make_random_case(0, image_count=3, class_count=2), tmp_path)
    model_files = write_small_model(tmp_path)
    return dc.port(*model_files, out=tmp_path / 'port', annotations=COCO_ANNOTATIONS, images=images)


def run_explain_command(capsys, directory, against, *flags):
    """Run `detcurves explain --json` on the port in `directory`, and return the parsed output."""
    capsys.readouterr()
    paths = directory / 'config.py', directory / 'model.pth'
    assert run_command('explain', *paths, '--against', against, '--json', *flags) == 0
    return json.loads(capsys.readouterr().out)


def assert_config_follows_recipe(config, spec, recipe):
    """Assert that no setting differs from `recipe`, and return the config's settings."""
    settings = get_config_settings(config, spec, build_protocol('coco'))
    changes, _ = build_ablation_steps(settings, get_recipe_settings(recipe, settings, spec))
    assert changes == []
    return settings


@pytest.mark.parametrize('path_type', [str, Path])
def test_port_function_matches_command(path_type, tmp_path, capsys):
    model_files = write_small_model(tmp_path)
    Path('my.names').write_text('cat\ndog\n')
    result = dc.port(
        *map(path_type, model_files),
        out=path_type('function'),
        names=path_type('my.names'),
        size=96,
        resize='letterbox',
        batch_size=2,
        recipe='darknet-map',
        protocol='darknet',
        masks=[[1, 2]],
    )
    assert capsys.readouterr() == ('', '')
    assert result.config_path == Path('function/config.py')
    assert result.checkpoint_path == Path('function/model.pth')
    assert (result.class_count, result.input_size, result.recipe) == (2, (96, 96), 'darknet-map')
    [note] = result.notes
    assert COCO_ANNOTATIONS in note
    flags = '--names my.names --size 96 --resize letterbox --batch-size 2 --masks 1,2'
    flags += ' --recipe darknet-map --protocol darknet'
    directory = port_model(Path('command'), *model_files, *flags.split())
    for path in result.config_path, result.checkpoint_path:
        assert path.read_bytes() == (directory / path.name).read_bytes()
    output = capsys.readouterr()
    assert '2 classes, input 96 x 96, darknet-map recipe' in output.out
    assert 'detcurves test command/config.py command/model.pth' in output.out
    assert 'Without --annotations' in output.err


@pytest.mark.parametrize(
    ('options', 'pattern'),
    [
        (dict(resize='crop'), "`resize` must be one of .*, got 'crop'"),
        (dict(recipe='yolo'), "`recipe` must be one of .*, got 'yolo'"),
        (dict(batch_size=0), '`batch_size` must be an integer .*, got 0'),
        (dict(batch_size=1.5), '`batch_size` must be an integer .*, got 1.5'),
        (dict(size=0), 'size.* 0'),
        (dict(size=(32, 32, 32)), r'size.*\(32, 32, 32\)'),
        (dict(protocol='cocoa'), "protocol 'cocoa'"),
        (dict(masks=[0, 1]), 'mask'),
        (dict(masks=[(-1, 0)]), 'mask'),
        (dict(masks=[]), 'mask'),
    ],
)
def test_port_function_rejects_invalid_option(options, pattern, tmp_path):
    with pytest.raises(dc.InputError, match=pattern):
        dc.port(*write_small_model(tmp_path), out='out', **options)
    assert not Path('out').exists()


@pytest.mark.parametrize('name', ['config.py', 'model.pth'])
def test_port_function_preserves_user_file(name, tmp_path):
    Path('out').mkdir()
    user_file = Path('out', name)
    user_file.write_text('user content')
    with pytest.raises(dc.InputError, match=name):
        dc.port(*write_small_model(tmp_path), out='out')
    assert user_file.read_text() == 'user content'
    assert list(Path('out').iterdir()) == [user_file]


def test_port_is_self_contained_and_not_trainable(tmp_path, capsys):
    """The class names contain quotes, escapes and mmengine's template syntax."""
    case = make_random_case(0, image_count=3, class_count=2)
    class_names = ['{{fileDirname}} "a\'', 'é\\n{{_base_.x}}']
    categories = sorted(case.ground_truth['categories'], key=lambda category: category['id'])
    for category, name in zip(categories, class_names, strict=True):
        category['name'] = name
    data_flags = '--annotations', COCO_ANNOTATIONS, '--images', write_coco(case, tmp_path)
    model_files = write_small_model(tmp_path)
    directory = port_model(tmp_path / 'port', *model_files, *data_flags).rename(tmp_path / 'moved')
    for path in model_files:
        path.unlink()
    checkpoint = torch.load(directory / 'model.pth', weights_only=True)
    assert all(isinstance(value, torch.Tensor) for value in checkpoint['state_dict'].values())
    summary = json.loads((run_ported_model(directory) / 'metrics.json').read_text())
    assert list(summary['per_class']) == class_names
    assert run_command('train', directory / 'config.py') == 2
    assert 'cannot be trained' in capsys.readouterr().err
    with pytest.raises(dc.InputError, match='cannot be trained'):
        MODELS.build(Config.fromfile(directory / 'config.py').model)(None, None, mode='loss')
    torch.save({'state_dict': {'weight': torch.ones(1)}}, 'other.pth')
    assert run_command('test', directory / 'config.py', 'other.pth') == 2
    assert 'not from `detcurves port`' in capsys.readouterr().err


def test_port_with_voc_annotations_or_images_only(tmp_path):
    case = make_random_case(0, image_count=3, class_count=2)
    images = write_voc(case, tmp_path)
    (tmp_path / 'my.names').write_text('\n'.join(case.class_names))
    arguments = *write_small_model(tmp_path), '--names', 'my.names'
    voc_run = run_ported_model(
        port_model(tmp_path / 'voc', *arguments, '--annotations', 'data/VOCdevkit/VOC2007')
    )
    summary = json.loads((voc_run / 'metrics.json').read_text())
    assert summary['protocol'].startswith('voc')
    gt_count = sum(not row['iscrowd'] for row in case.ground_truth['annotations'])
    assert summary['counts']['ground_truth'] == gt_count
    unlabeled_run = run_ported_model(
        port_model(tmp_path / 'unlabeled', *arguments, '--images', images)
    )
    voc_count, unlabeled_count = (
        len(json.loads((run / 'detections.json').read_text())) for run in (voc_run, unlabeled_run)
    )
    assert voc_count == unlabeled_count > 0


@pytest.mark.parametrize(
    'name', ['yolov3_416', 'yolov3-tiny_416', 'yolov4_416', 'yolov4_608', 'yolov4-tiny_416']
)
def test_shipped_darknet_config_follows_recipe(yolo_data, name):
    model_name, size = name.split('_')
    spec, graph = parse_darknet_cfg(yolo_data / f'darknet/stock/{model_name}.cfg')
    config = Config.fromfile(get_config_directory() / f'{name}_coco.py')
    settings = assert_config_follows_recipe(config, spec, 'darknet')
    assert settings['resize'].size == (int(size), int(size))
    assert config.model.backbone.num_parameters == graph.parameter_count


@pytest.mark.parametrize('variant', 'smlx')
def test_shipped_yolov5_config_follows_recipe(yolo_data, variant):
    spec = read_yolov5(yolo_data / 'yolov5/yolov5n.pt').description
    config = Config.fromfile(get_config_directory() / f'yolov5{variant}_640_coco.py')
    settings = assert_config_follows_recipe(config, spec, 'yolov5')
    assert settings['resize'].description == 'rect 640, batch 32'


def test_shipped_config_accepts_only_matching_checkpoint(yolo_data, coco_subset, tmp_path, capsys):
    cfg, config_directory = yolo_data / 'darknet/stock/yolov4-tiny.cfg', get_config_directory()
    (tmp_path / 'seeded.weights').write_bytes(make_seeded_weights(cfg))
    directory = port_model(tmp_path / 'port', cfg, 'seeded.weights')
    (tmp_path / 'data/coco/annotations').mkdir(parents=True)
    shutil.copy(coco_subset['annotations'], COCO_ANNOTATIONS)
    (tmp_path / 'data/coco/val2017').symlink_to(coco_subset['images'])
    overrides = 'model.test_cfg.max_candidates=500', 'test_dataloader.dataset.indices=2'
    expected = (run_ported_model(directory, *overrides) / 'detections.json').read_bytes()
    shipped_config = config_directory / 'yolov4-tiny_416_coco.py'
    run_directory = run_ported_model(directory, *overrides, config=shipped_config)
    assert (run_directory / 'detections.json').read_bytes() == expected
    assert len(json.loads(expected)) > 10
    mismatched_config = config_directory / 'yolov3_416_coco.py'
    assert run_command('test', mismatched_config, directory / 'model.pth') == 2
    assert 'the checkpoint has 6,053,502' in capsys.readouterr().err


def test_explain_endpoints_match_test_runs(yolo_data, coco_subset, tmp_path, capsys, monkeypatch):
    directories = start_directory, end_directory = tmp_path / 'start', tmp_path / 'end'
    for directory, recipe in zip(directories, (None, 'mmdet'), strict=True):
        dc.port(
            yolo_data / 'yolov5/yolov5n.pt', out=directory, size=320, recipe=recipe, **coco_subset
        )
    start, end = (load_metrics(run_ported_model(directory))['mAP'] for directory in directories)
    forward, batch_sizes = Network.forward, []

    def record_and_forward(network, images):
        batch_sizes.append(len(images))
        return forward(network, images)

    monkeypatch.setattr(Network, 'forward', record_and_forward)
    explanation = run_explain_command(capsys, start_directory, 'mmdet', '--out', 'explained')
    steps = explanation['steps']
    assert sum(batch_sizes) == 2 * SUBSET_IMAGE_COUNT
    assert (explanation['start'], explanation['end']) == (start, end)
    assert abs(start - end) > 0.001
    assert sum(step['delta'] for step in steps) == pytest.approx(end - start, abs=1e-12)
    assert all(step['low'] <= step['delta'] <= step['high'] for step in steps)
    changed_settings = {step['rule'] for step in steps}
    assert {'resize', 'nms_pre', 'conf_thr', 'score_thr', 'nms', 'max_per_img'} <= changed_settings
    assert run_explain_command(capsys, start_directory, end_directory / 'config.py') == explanation
    file_names = {path.name for path in (tmp_path / 'explained').iterdir()}
    assert file_names == {MANIFEST_FILE, 'explanation.json', 'report.html', 'waterfall.png'}


@pytest.mark.parametrize(
    ('setting', 'override'),
    [
        ('scale_x_y', 'model = dict(bbox_head=dict(scale_x_y=1.2))'),
        ('nms', 'model = dict(test_cfg=dict(nms=dict(iou_thr=0.3)))'),
        ('resize', '_base_.test_dataloader.dataset.pipeline[1].letterbox = True'),
        ('protocol', "test_evaluator = dict(protocol='darknet')"),
    ],
)
def test_explain_single_changed_setting(
    yolo_data, coco_subset, tmp_path, capsys, setting, override
):
    model_files = yolo_data / f'{YOLO_FASTEST}.cfg', yolo_data / f'{YOLO_FASTEST}.weights'
    dc.port(*model_files, out=tmp_path, **coco_subset)
    target = tmp_path / 'target.py'
    target.write_text(f"_base_ = 'config.py'\ntest_dataloader = dict(batch_size=3)\n{override}\n")
    explanation = run_explain_command(capsys, tmp_path, target)
    [step] = explanation['steps']
    assert (step['rule'], step['delta']) == (setting, explanation['end'] - explanation['start'])
    expected_end = load_metrics(run_ported_model(tmp_path, config=target))['mAP']
    assert explanation['end'] == pytest.approx(expected_end, abs=1e-6)
    assert abs(step['delta']) > 1e-4


def test_explain_same_recipe_has_no_steps(small_port, capsys):
    assert run_explain_command(capsys, small_port.config_path.parent, 'darknet')['steps'] == []
    assert Path('work_dirs/explain/waterfall.png').is_file()


def test_explain_rejects_invalid_input(small_port, capsys):
    config, checkpoint = small_port.config_path, small_port.checkpoint_path
    subset_config = config.with_name('subset.py')
    subset_config.write_text(
        "_base_ = 'config.py'\ntest_dataloader = dict(dataset=dict(indices=1))"
    )
    yolox_config = get_config_directory() / 'demo_yolox_shapes.py'
    for *paths, against, expected_message in [
        (config, checkpoint, 'darknett', 'must be a config file or one of'),
        (config, checkpoint, subset_config, 'differs in its dataset'),
        (config, config, 'mmdet', 'cannot be loaded'),
        (yolox_config, checkpoint, 'mmdet', 'requires a model from'),
    ]:
        assert run_command('explain', *paths, '--against', against) == 2
        assert expected_message in capsys.readouterr().err
        with pytest.raises(dc.InputError, match=expected_message):
            dc.explain(*paths, against)


def test_explain_function_writes_files_only_with_out(small_port, tmp_path, capsys):
    arguments = small_port.config_path, small_port.checkpoint_path, 'mmdet'
    initial_paths = set(tmp_path.rglob('*'))
    explanation = dc.explain(*arguments, protocol='darknet')
    assert set(tmp_path.rglob('*')) == initial_paths
    assert capsys.readouterr().out == ''
    assert (explanation.metric, explanation.start_name, explanation.end_name) == (
        'mAP',
        'port',
        'mmdet',
    )
    last_step = explanation.steps[-1]
    assert (last_step.rule, last_step.before, last_step.after) == ('protocol', 'coco', 'darknet')
    assert dc.explain(*map(str, arguments), protocol='darknet', out='out') == explanation
    assert json.loads(Path('out/explanation.json').read_text()) == explanation.to_dict()


def test_explain_function_preserves_user_file(small_port):
    user_file = small_port.config_path.with_name('report.html')
    user_file.write_text('user content')
    with pytest.raises(dc.InputError, match=r'report\.html'):
        dc.explain(small_port.config_path, 'missing.pth', 'mmdet', out=user_file.parent)
    assert user_file.read_text() == 'user content'


def test_port_and_explain_run_silently_in_plain_script(tmp_path, monkeypatch):
    """The script has no `register` call and no `__main__` guard."""
    images = write_coco(make_random_case(0, image_count=3, class_count=2), tmp_path)
    cfg, weights = write_small_model(tmp_path)
    Path('script.py').write_text(
        'import sys\n'
        'import detcurves_mm as dc\n'
        'cfg, weights, annotations, images = sys.argv[1:]\n'
        "ported = dc.port(cfg, weights, out='port', annotations=annotations, images=images)\n"
        "assert dc.explain(ported.config_path, ported.checkpoint_path, 'mmdet').steps\n"
    )
    monkeypatch.setenv('PYTHONPATH', str(Path(dc.__file__).parents[1]))
    command = [sys.executable, '-W', 'ignore', 'script.py', cfg, weights, COCO_ANNOTATIONS, images]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (process.returncode, process.stdout, process.stderr) == (0, '', '')
