"""Tests the packaged face detection configs on small generated datasets."""

import json
import uuid
from pathlib import Path

import pytest
from mmengine import Config
from mmengine.runner import Runner

import detcurves_mm as dc
from detcurves_mm.apis.demo import get_config_directory
from detcurves_mm.cli.main import main
from tests.support import faces
from tests.support.cases import assert_metrics_close
from tests.support.mmdet_helpers import RegisteredReplayModel
from tests.support.runners import load_metrics_json

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')


def load_face_config(name):
    config = Config.fromfile(str(get_config_directory() / f'retinanet_r50_fpn_1x_{name}.py'))
    config.update(work_dir='.', experiment_name=uuid.uuid4().hex, param_scheduler=None)
    config.visualizer.name = config.experiment_name
    for stage in 'train', 'val', 'test':
        config[f'{stage}_dataloader'].update(num_workers=0, persistent_workers=False)
    return config


def use_replay_model(config, detections_by_path):
    """Replace the model in `config` by one that returns the given detections."""
    RegisteredReplayModel.cases[config.experiment_name] = {
        str(path): faces.make_pred_instances(detections)
        for path, detections in detections_by_path.items()
    }
    config.model = dict(type='RegisteredReplayModel', key=config.experiment_name)


def evaluate_with_cli(capsys, *arguments):
    capsys.readouterr()
    assert main(['eval', *arguments, '--json']) == 0
    return json.loads(capsys.readouterr().out)['metrics']


@pytest.mark.parametrize('ann_file', [None, 'data/FDDB/FDDB-folds'])
def test_fddb_metrics_agree_across_validation_test_and_saved_records(ann_file, tmp_path, capsys):
    samples, root = faces.make_random_fddb(0), tmp_path / 'data/FDDB'
    expected = dc.evaluate(*faces.write_fddb(samples, root)).metrics
    config = load_face_config('fddb')
    detections_by_path = {
        root / f'originalPics/{name}.jpg': detections for name, (_, detections) in samples.items()
    }
    use_replay_model(config, detections_by_path)
    config.train_dataloader.dataset = config.val_dataloader.dataset
    config.train_cfg.max_epochs = 2
    config.val_evaluator.ann_file = config.test_evaluator.ann_file = ann_file
    runner = Runner.from_cfg(config)
    runner.train()
    for epoch in 1, 2:
        assert_metrics_close(load_metrics_json(tmp_path, f'epoch_{epoch}')['metrics'], expected)
        image_directory = Path(runner.log_dir, 'vis_data/vis_image')
        assert len(list(image_directory.glob(f'detcurves_worst_*_{epoch}.png'))) == len(samples)
    log = Path(runner.logger.log_file).read_text()
    assert log.count('detcurves/cont_tpr@2000fp: ') == 2
    assert 'skipped' not in log

    assert_metrics_close(runner.test(), expected, prefix='detcurves/')
    detections_path = 'detcurves/test/detections.txt'
    for gt_path in 'data/FDDB/FDDB-folds', 'detcurves/test/ground_truth.txt':
        assert_metrics_close(evaluate_with_cli(capsys, gt_path, detections_path), expected)
    assert Path(detections_path).read_text().startswith('2002/01/big/img_0\n')


def test_fddb_dataset_trains_yolox_on_selected_folds(tmp_path):
    faces.write_fddb(faces.make_random_fddb(0), tmp_path / 'data/FDDB')
    config = Config.fromfile(str(get_config_directory() / 'demo_yolox_shapes.py'))
    config.model.bbox_head.num_classes = 1
    config.train_cfg.max_epochs = 1
    config.val_evaluator.protocol = 'fddb'
    for fold, loader in enumerate([config.train_dataloader, config.val_dataloader], 1):
        loader.dataset = dict(
            type='FDDBDataset',
            data_root='data/FDDB',
            data_prefix=dict(img='originalPics'),
            folds=[fold],
            filter_cfg=dict(filter_empty_gt=fold == 1),
            pipeline=loader.dataset.pipeline,
        )
    config.dump('faces.py')
    assert main(['train', 'faces.py', '--work-dir', '.']) == 0
    result = load_metrics_json(tmp_path, 'epoch_1')
    assert (result['protocol'], result['counts']['images'], result['findings']) == ('fddb', 3, [])


def make_wider_config(samples, tmp_path):
    """Write mmdet's layout with no faces in its XML files, so only the .mat files provide them."""
    root, image_directory = tmp_path / 'data/WIDERFace', Path('data/WIDERFace/WIDER_val')
    files = faces.write_wider(samples, root)
    (image_directory / 'Annotations').mkdir(parents=True)
    size = '<size><width>120</width><height>90</height></size>'
    for image_name in samples:
        event, name = image_name.split('/')
        faces.write_image(image_directory / event / f'{name}.jpg')
        xml = f'<annotation><folder>{event}</folder>{size}</annotation>'
        (image_directory / f'Annotations/{name}.xml').write_text(xml)
    (root / 'val.txt').write_text(''.join(f'{Path(name).name}\n' for name in reversed(samples)))
    config = load_face_config('widerface')
    detections_by_path = {
        image_directory / f'{name}.jpg': detections for name, (_, _, detections) in samples.items()
    }
    use_replay_model(config, detections_by_path)
    return config, files


def test_wider_metrics_with_mmdet_dataset(tmp_path, capsys):
    config, files = make_wider_config(faces.make_random_wider(0), tmp_path)
    expected = dc.evaluate(*files).metrics
    assert_metrics_close(Runner.from_cfg(config).test(), expected, prefix='detcurves/')
    for gt_path in str(files[0]), 'detcurves/test':
        assert_metrics_close(evaluate_with_cli(capsys, gt_path, 'detcurves/test'), expected)
    assert (tmp_path / 'detcurves/test/pr_subsets.png').is_file()


def test_wider_val_loop_rejects_missing_mat_files(tmp_path):
    config, _ = make_wider_config(faces.make_random_wider(0), tmp_path)
    config.val_evaluator.ann_file = None
    with pytest.raises(dc.InputError, match=r'\.mat files'):
        Runner.from_cfg(config).val_loop  # noqa: B018
