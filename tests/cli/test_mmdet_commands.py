"""Tests of `detcurves train`, `test` and `demo` with real detectors."""

import subprocess
import sys
from pathlib import Path

import pytest
from mmengine import Config

import detcurves_mm as dc
from detcurves_mm.apis.demo import get_config_directory
from detcurves_mm.cli.main import main
from detcurves_mm.engine.config import add_detcurves_metric
from tests.support.cases import make_random_case
from tests.support.mmdet_helpers import write_coco
from tests.support.runners import load_metrics_json

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')

TOOLS_DIRECTORY = Path(__file__).parents[2] / 'tools'


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope='module')
def demo(tmp_path_factory):
    """Run the demo, and return its `work_dir` and stdout."""
    work_dir = tmp_path_factory.mktemp('demo')
    return work_dir, run_python('-m', 'detcurves_mm', 'demo', '--work-dir', work_dir)


def test_demo_converges_and_prints_output_paths(demo):
    work_dir, output = demo
    metrics = load_metrics_json(work_dir)['metrics']
    assert metrics['mAP'] > 0.3
    assert metrics == load_metrics_json(work_dir, 'epoch_6')['metrics']
    assert str(work_dir / 'detcurves/epoch_6/history.png') in output
    assert (work_dir / 'detcurves/epoch_6/history.png').is_file()
    result = dc.evaluate(work_dir / 'data/val.json', work_dir / 'detcurves/test')
    assert result.to_dict() == load_metrics_json(work_dir)


def test_launcher_adds_metric_on_two_cpu_ranks(demo, tmp_path, monkeypatch):
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    work_dir, _ = demo
    config = Config.fromfile(str(work_dir / 'demo_yolox_shapes.py'))
    config.pop('custom_imports')
    config.test_evaluator = dict(type='CocoMetric', ann_file=str(work_dir / 'data/val.json'))
    config.dump('plain.py')
    launcher = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1']
    flags = ['--work-dir', tmp_path, '--launcher', 'pytorch', '--out', 'dump.pkl']
    output = run_python(
        *launcher, TOOLS_DIRECTORY / 'test.py', 'plain.py', work_dir / 'epoch_6.pth', *flags
    )
    metrics = load_metrics_json(tmp_path)['metrics']
    assert f'coco/bbox_mAP: {metrics["mAP"]:.3f}0' in output
    assert metrics['mAP'] == pytest.approx(load_metrics_json(work_dir)['metrics']['mAP'], abs=1e-3)
    assert (tmp_path / 'dump.pkl').is_file()


@pytest.mark.parametrize('name', ['retinanet_r50_fpn_1x_coco', 'yolov3_d53_608_273e_coco'])
def test_shipped_config_trains_validates_and_tests(name, tmp_path):
    case = make_random_case(0, image_count=2)
    write_coco(case, tmp_path)
    config = Config.fromfile(str(get_config_directory() / f'{name}.py'))
    config.model.backbone.init_cfg = None  # Do not download pretrained weights.
    config.train_cfg.update(max_epochs=1, val_interval=1)
    config.default_hooks.checkpoint.interval = -1
    config.default_hooks.checkpoint.save_last = False
    pipeline = config.val_dataloader.dataset.pipeline
    pipeline[1].scale = (64, 64)
    for stage in 'train', 'val', 'test':
        loader = config[f'{stage}_dataloader']
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(metainfo=dict(classes=case.class_names))
        loader.dataset.pipeline = [pipeline[index] for index in (0, 2, 1, 3)]
    config.model.bbox_head.num_classes = len(case.class_names)
    config.dump('small.py')
    assert main(['train', 'small.py', '--work-dir', '.']) == 0
    assert main(['test', 'small.py', 'best_detcurves_mAP_epoch_1.pth', '--work-dir', '.']) == 0
    assert load_metrics_json(tmp_path) == load_metrics_json(tmp_path, 'epoch_1')
    assert load_metrics_json(tmp_path)['counts']['images'] == 2
    Path('best_detcurves_mAP_epoch_1.pth').unlink()


def test_missing_config_or_checkpoint_exits_with_2(demo, capsys):
    assert main(['train', 'absent.py']) == 2
    assert 'absent.py' in capsys.readouterr().err
    config = str(demo[0] / 'demo_yolox_shapes.py')
    assert main(['test', config, 'absent.pth', '--work-dir', '.']) == 2
    assert 'absent.pth' in capsys.readouterr().err


def test_add_detcurves_metric_copies_evaluation_keys():
    coco_metric = dict(type='mmdet.CocoMetric', ann_file='a.json', metric=['bbox', 'segm'])
    added_metric = dict(type='DetCurvesMetric', ann_file='a.json')
    assert add_detcurves_metric(coco_metric) == [coco_metric, added_metric]
    assert add_detcurves_metric(dict(metrics=[coco_metric])) == dict(
        metrics=[coco_metric, added_metric]
    )
    assert add_detcurves_metric([added_metric, coco_metric]) == [added_metric, coco_metric]
    added_voc_metric = add_detcurves_metric(dict(type='VOCMetric'))[1]
    assert added_voc_metric == dict(type='DetCurvesMetric', eval_mode='11points')
