import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.graph.model_file import load_model
from pipeline.data import file_source
from pipeline.data.model.yolo import values_per_class_row
from pipeline.data.sources import split_holdout
from tests.datasets import detector, opened, passthrough, samples_of, save_image, save_text

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"


@pytest.fixture
def images(tmp_path):
    for index in range(5):
        save_image(tmp_path / "a" / f"{index}.png", index)
    return tmp_path / "a"


def numbers(tmp_path, values):
    np.save(tmp_path / "values.npy", np.reshape(values, (-1, 1)))
    return opened(tmp_path / "values.npy", passthrough((1, 1)))


@pytest.mark.parametrize(("count", "held"), [(1, 0), (3, 0), (4, 1), (7, 1), (8, 2), (12, 2), (128, 16), (600, 64)])
def test_an_eighth_is_held_back(tmp_path, count, held):
    assert [len(side) for side in split_holdout(numbers(tmp_path, range(count)))] == [count - held, held]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=30))
def test_holding_back_ignores_order_and_keeps_copies_together(tmp_path, values):
    rest, held = (side.sample_hashes() for side in split_holdout(numbers(tmp_path, values)))
    assert len(rest) + len(held) == len(values) and len(rest) >= len(held) and not set(rest) & set(held)
    assert sorted(split_holdout(numbers(tmp_path, values[::-1]))[1].sample_hashes()) == sorted(held)


def test_a_dynamic_batch_is_one(images):
    source = opened(images, detector(shape=("batch", 3, 32, 32)))
    assert [(len(batch.feed["x"]), batch.padding) for batch in source] == [(1, 0)] * 5


def test_a_fixed_batch_is_filled_and_stays(images):
    source = opened(images, detector(shape=(2, 3, 32, 32)))
    assert [(len(batch.feed["x"]), batch.padding) for batch in source] == [(2, 0), (2, 0), (2, 1)]


def test_whole_feeds_keep_their_own_shapes(tmp_path):
    for index, tokens in enumerate((4, 4, 5)):
        np.savez(tmp_path / f"{index}.npz", x=np.full((1, tokens), index))
    source = opened(tmp_path, passthrough(("batch", "tokens")))
    assert [batch.feed["x"].tolist() for batch in source] == [[[0] * 4], [[1] * 4], [[2] * 5]]


def test_the_fingerprint_follows_content_and_preprocessing_not_paths(images):
    before = opened(images).fingerprint()
    moved = images.rename(images.with_name("b"))
    assert opened(moved).fingerprint() == before != opened(moved, channel_order="bgr").fingerprint()
    save_image(moved / "0.png", 99)
    assert opened(moved).fingerprint() != before


def test_each_file_is_hashed_once(images, monkeypatch):
    hashed = []
    monkeypatch.setattr(file_source, "hash_file", lambda path: hashed.append(path) or path.name)
    rest, held = split_holdout(opened(images))
    assert rest.spread(2).fingerprint() != held.fingerprint() and len(hashed) == 5


def test_a_source_can_be_sent_to_a_process_in_another_folder(images, monkeypatch):
    monkeypatch.chdir(images.parent)
    source = opened(Path(images.name)).subset([3, 0])
    expected, sent = samples_of(source), pickle.dumps(source)
    monkeypatch.chdir(images)
    assert samples_of(pickle.loads(sent)) == expected


def test_what_is_no_data_is_named(tmp_path, images):
    (tmp_path / "empty").mkdir()
    np.save(images / "extra.npy", np.ones(3))
    for path, message in [
        (tmp_path / "missing", "does not exist"),
        (tmp_path / "empty", "holds no images"),
        (save_text(tmp_path / "a.xlsx", "1,2"), "is not a known form"),
        (images, "holds both images"),
    ]:
        with pytest.raises(InputError, match=f"{path.name} {message}"):
            opened(path)


def test_arrays_need_no_image_library(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 4)))
    script = f"""
import sys
from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from tests.graphs import Net
net = Net()
model = net.output(net.op("Relu", net.input(shape=(1, 4)))).model()
source = open_source({str(tmp_path / "a.npy")!r}, model, Recipe(), "calib")
print(len(list(source)), {{"cv2", "PIL"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True) == "2 set()\n"


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample models")
@pytest.mark.parametrize(("name", "values"), [("yolov5n_dynamic", 80), ("yolo26n-seg", 80), ("yolo11n-pose", 52)])
def test_real_exports_are_recognized_without_their_metadata(images, name, values):
    model = load_model(SHARED / "models" / f"{name}.onnx")
    model.proto.ClearField("metadata_props")
    assert values_per_class_row(model) == values
    assert opened(images, model).batch(0).feed["images"].shape == (1, 3, 640, 640)
