"""Access to the files in the reference data that a released version wrote."""

import shutil

RELEASE = 'e9955ff'
# The source files of every released port, relative to the reference data directory.
PORT_SOURCES = {
    'darknet_port': ('yolo/darknet/yolo-fastest-1.1.cfg', 'yolo/darknet/yolo-fastest-1.1.weights'),
    'yolov5_port': ('yolo/yolov5/v3_0/yolov5_v3_0_narrow.pt',),
}


def copy_released_directory(reference_data, name, parent_directory):
    """Return a writable copy of the released directory `name`, inside `parent_directory`."""
    target = shutil.copytree(reference_data / 'released' / RELEASE / name, parent_directory / name)
    for path in target, *target.rglob('*'):
        path.chmod(0o755 if path.is_dir() else 0o644)  # `copytree` copies read-only modes.
    return target
