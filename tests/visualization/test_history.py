import json

from detcurves_mm.visualization.history import History
from tests.support.cases import make_random_case


def test_history_read_migrates_released_file(reference_data, tmp_path):
    path = reference_data / 'released/e9955ff/work_dir/detcurves/history.json'
    released_text = path.read_text()
    assert '"best_f1_score"' in released_text
    History.read(path).write(tmp_path / 'history.json')
    expected = json.loads(released_text.replace('"best_f1_score"', '"best_f1_threshold"'))
    assert json.loads((tmp_path / 'history.json').read_text()) == expected
    assert expected['format_version'] == 1


def test_history_read_migrates_renamed_metric_key(tmp_path):
    history, path = History(origin='run'), tmp_path / 'history.json'
    history.add_snapshot(1, make_random_case(0).evaluate(tmp_path))
    history.write(path)
    assert History.read(path) == history
    path.write_text(path.read_text().replace('"best_f1_threshold"', '"best_f1_score"'))
    assert '"best_f1_score"' in path.read_text()
    assert History.read(path) == history
