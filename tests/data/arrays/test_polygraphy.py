import gc
import json
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polygraphy.json import save_json, to_json

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data import json_files
from tests.datasets import opened, passthrough, rows_of, save_text

MODEL = passthrough((1, 4))
ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
FEEDS = [{"x": row[None]} for row in ROWS]
LOADER = """
import itertools
import numpy as np

def load_data():
    reused = np.empty((1, 4))
    for start in (0, 4, 8):
        reused[:] = np.arange(start, start + 4)
        yield {"x": reused}

def endless():
    return ({"x": np.full(4, n)} for n in itertools.count())

def failing():
    yield {"x": np.ones(4)}
    raise OSError("no camera")

def pairs():
    return [(np.ones(4), 1)]

def nothing():
    return []
"""


def test_a_loader_script_runs_once_and_leaves_nothing(tmp_path):
    source = opened(save_text(tmp_path / "loader.py", LOADER), MODEL)
    np.testing.assert_array_equal(rows_of(source), ROWS)
    spool, sent = source.items[0].parts[0].stored.path, pickle.dumps(source)
    del source
    gc.collect()
    assert not spool.parent.exists() and [path.name for path in tmp_path.iterdir()] == ["loader.py"]
    np.testing.assert_array_equal(rows_of(pickle.loads(sent)), ROWS)


def test_a_named_endless_loader_stops_at_max_samples(tmp_path):
    save_text(tmp_path / "loader.py", LOADER)
    assert rows_of(opened(tmp_path / "loader.py:endless", MODEL, "calib", max_samples=5))[:, 0].tolist() == [*range(5)]


@pytest.mark.parametrize(
    ("function", "message"),
    [("failing", "no camera"), ("pairs", "tuple"), ("nothing", "0 feeds"), ("absent", "absent")],
)
def test_a_faulty_loader_is_named(tmp_path, function, message):
    save_text(tmp_path / "loader.py", LOADER)
    with pytest.raises(InputError, match=rf"loader\.py.*{message}"):
        opened(tmp_path / f"loader.py:{function}", MODEL)


def test_inputs_that_polygraphy_saved_as_one_file_or_one_each(tmp_path):
    save_json(FEEDS, str(tmp_path / "inputs.json"))
    save_text(tmp_path / "windows.json", to_json(FEEDS).replace("\n", "\r\n").encode("utf-8-sig"))
    for index, feed in enumerate(FEEDS):
        save_text(tmp_path / "each" / f"{index}.json", to_json(feed))
    for name in ("inputs.json", "windows.json", "each"):
        np.testing.assert_array_equal(rows_of(opened(tmp_path / name, MODEL)), ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([{"x": {"tensor": "gAJ9", "polygraphy_class": "Tensor"}}]), "pickled torch tensors"),
        (json.dumps([{"x": {"array": "gAJ9cQAu"}}]), "damaged or pickled"),
        (json.dumps([{"image_id": 1, "score": 0.5}]), "neither a COCO"),
        (to_json(FEEDS)[:-1], "premature EOF"),
        (to_json(FEEDS)[:200], "as JSON"),
        (to_json(FEEDS) * 2, "trailing garbage"),
        ("[]", "0 feeds"),
        ("", "as JSON"),
        pytest.param("[" * 100_000, "as JSON", id="deep"),
    ],
)
def test_other_json_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"inputs\.json.*{message}"):
        opened(save_text(tmp_path / "inputs.json", text), MODEL)


TABLES = st.dictionaries(
    st.text(max_size=4), st.text('a"],\\ ') | st.lists(st.integers(-(2**62), 2**62), max_size=3), max_size=3
)


@given(st.lists(TABLES, max_size=4), st.sampled_from([None, 0, 4]), st.integers(1, 9))
def test_a_list_reads_the_same_in_pieces_of_any_size(tmp_path, monkeypatch, tables, indent, chunk):
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", chunk)
    path = save_text(tmp_path / "list.json", " \n" + json.dumps(tables, indent=indent) + "\n")
    assert list(json_files.json_elements(path)) == tables


def test_the_size_limit_is_for_one_element_and_only_one_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "MAX_JSON_BYTES", 20_000)
    path = save_text(tmp_path / "list.json", json.dumps([{"x": "a" * 10_000}] * 300 + [{"x": "a" * 30_000}]))
    elements = json_files.json_elements(path)
    next(elements)
    tracemalloc.start()
    count = sum(1 for _ in islice(elements, 299))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 299 and peak < path.stat().st_size / 10
    with pytest.raises(InputError, match="a value of over"):
        next(elements)


@pytest.mark.parametrize("name", ["é", "画像", "aя", "😀"])
def test_json_is_utf_8_whatever_its_first_bytes(tmp_path, name):
    for value in ([name], [{name: 1}]):
        path = save_text(tmp_path / "list.json", json.dumps(value, ensure_ascii=False).encode())
        assert json_files.is_json_list(path) and list(json_files.json_elements(path)) == value
