from pathlib import Path

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.graph.model_file import load_model
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.demo import dataset as files
from pipeline.demo.scenes import CLASS_NAMES, draw_scene
from pipeline.tasks.recognition.decide import task_for
from pipeline.verify.measure.compare import evaluate
from tests.datasets import save_text
from tests.views import HINTS


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_what_ships_is_under_a_megabyte():
    assert sum(path.stat().st_size for path in Path(files.__file__).parent.glob("*.*")) < 1_000_000


def test_the_same_counts_give_the_same_files_also_over_a_larger_or_unfinished_demo(tmp_path):
    files.write_demo(tmp_path / "a", calib=2, val=3)
    files.write_demo(tmp_path / "b", calib=4, val=4)
    (tmp_path / "b/images/val/scene_0001.jpg").unlink()
    files.write_demo(tmp_path / "b", calib=2, val=3)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") and len(contents(tmp_path / "a")) == 12


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "data.yaml", "images/val/scene_0900.jpg", "labels/val/mine.txt"])
def test_a_users_file_stops_the_demo_before_it_writes(tmp_path, name, earlier):
    if earlier:
        files.write_demo(tmp_path, calib=1, val=1)
    save_text(tmp_path / name, "mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Move it away"):
        files.write_demo(tmp_path, calib=2, val=2)
    assert contents(tmp_path) == before


def test_no_scene_serves_two_uses():
    assert len({draw_scene(use, n).image.tobytes() for use in ("training", "calib", "val") for n in range(4)}) == 12


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    model_path, data = files.write_demo(tmp_path_factory.mktemp("demo"), calib=1, val=40)
    model = load_model(model_path)
    return model, open_source(data, model, Recipe(), "val")


def test_labels_read_back_as_the_boxes_that_were_drawn(demo):
    scene, (sample,) = draw_scene("val", 3), demo[1].batch(3).samples
    corners = [(x, y, x + width, y + height) for x, y, width, height in (held.box for held in sample.instances)]
    np.testing.assert_allclose(corners, scene.boxes, atol=0.01)
    assert [held.class_index for held in sample.instances] == scene.classes.tolist()
    assert demo[1].class_names == CLASS_NAMES


def test_the_detector_is_good_and_has_accuracy_to_lose(demo):
    model, source = demo
    runner = OnnxRunner(model)
    metric = evaluate(runner, {"": runner}, source, task_for(model, runner, source, HINTS))[""].metric
    assert "mAP" in metric.name and 65 < metric.reference < 95
