import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.arrays import files as array_files
from pipeline.data.arrays import source as array_source
from tests.datasets import classifier, opened, passthrough, rows_of, samples_of, save_text
from tests.graphs import Net

ROWS = np.random.default_rng(0).standard_normal((6, 3, 2, 4)).astype(np.float32)
SHAPE = (1, 3, 2, 4)


def model_with(**inputs):
    net = Net()
    for name, (shape, dtype) in inputs.items():
        net.output(net.op("Identity", net.input(name, shape, dtype)), dtype=dtype)
    return net.model()


def save_each(folder, arrays, save=lambda path, array: np.savez(path, x=array)):
    folder.mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        save(folder / f"feed_{index}", array)
    return folder


@pytest.mark.parametrize(
    "save",
    [
        lambda path, row: np.savez(path, x=row[None]),
        lambda path, row: np.savez(path, x=row),
        lambda path, row: np.savez(path, row),
        lambda path, row: np.savez_compressed(path, x=row[None].astype(np.float64), note=np.array({"a": 1})),
        lambda path, row: np.save(path, row[None]),
        lambda path, row: np.save(path, np.asfortranarray(row).astype(">f8")),
    ],
)
@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_folder_of_feeds(tmp_path, save, batch):
    model = passthrough((batch, *SHAPE[1:]))
    source = opened(save_each(tmp_path / "a", ROWS, save), model)
    assert [(batch.stacked, batch.feed["x"].shape, batch.feed["x"].dtype) for batch in source] == [
        (False, SHAPE, "f4")
    ] * 6
    np.testing.assert_array_equal(rows_of(source), ROWS)
    assert source.fingerprint() == opened(save_each(tmp_path / "b", ROWS[:, None]), model).fingerprint()


@pytest.mark.parametrize("array", [ROWS, ROWS[:, None], ROWS.astype(np.float64), np.asfortranarray(ROWS)])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_one_file_with_a_sample_axis(tmp_path, array, save):
    save(tmp_path / "all", array)
    (path,) = tmp_path.iterdir()
    source = opened(path, passthrough(SHAPE))
    assert len(source) == 6 and source.sample_names()[5] == f"{path.name}[5]"
    np.testing.assert_array_equal(rows_of(source), ROWS)
    np.testing.assert_array_equal(rows_of(pickle.loads(pickle.dumps(source.subset([4, 1])))), ROWS[[4, 1]])


def test_one_file_with_one_sample_and_no_batch_axis(tmp_path):
    np.save(tmp_path / "one.npy", ROWS[0])
    np.testing.assert_array_equal(rows_of(opened(tmp_path / "one.npy", passthrough(SHAPE))), ROWS[:1])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_file_is_never_in_memory_whole(tmp_path, save):
    save(tmp_path / "big.npz", x=np.zeros((64, 1 << 17), np.float32))
    model = passthrough((1, 1 << 17))
    tracemalloc.start()
    count = sum(1 for _ in opened(tmp_path / "big.npz", model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 64 and peak < 8 << 20


@pytest.mark.parametrize("form", ["file", "rows", "batches"])
def test_a_short_last_batch_is_filled_with_real_rows(tmp_path, form):
    np.save(tmp_path / "all.npy", ROWS)
    parts = {"rows": ROWS, "batches": [ROWS[:4], ROWS[4:]]}
    path = save_each(tmp_path / "feeds", parts[form]) if form in parts else tmp_path / "all.npy"
    full, short = source = opened(path, passthrough((4, *SHAPE[1:])))
    assert (len(source), full.padding, short.padding, len(short.samples)) == (6, 0, 2, 2)
    np.testing.assert_array_equal(short.feed["x"], ROWS[[4, 5, 4, 5]])
    np.testing.assert_array_equal(rows_of(source), ROWS)


def test_feeds_keep_their_own_lengths_and_batch(tmp_path):
    feeds = [np.ones((2, 5), np.int32), np.ones((1, 9), np.float64), np.ones(3, np.uint8)]
    source = opened(save_each(tmp_path, feeds), passthrough(("batch", "tokens"), np.int64))
    assert [(batch.feed["x"].shape, batch.feed["x"].dtype) for batch in source] == [
        (shape, np.int64) for shape in ((2, 5), (1, 9), (1, 3))
    ]


@pytest.mark.parametrize("state_shape", [(3, 2, 1, 4), (6, 1, 4)])
def test_inputs_without_a_common_batch_axis(tmp_path, state_shape):
    model = model_with(audio=((1, 5), np.float32), state=((2, 1, 4), np.float32), rate=((), np.int64))
    state = np.arange(24.0)
    np.savez(tmp_path / "all.npz", audio=np.ones((3, 5)), state=state.reshape(state_shape), rate=16000)
    last = list(opened(tmp_path / "all.npz", model))[2]
    assert (last.stacked, last.feed["audio"].shape, last.feed["rate"].shape, last.feed["rate"]) == (
        False,
        (1, 5),
        (),
        16000,
    )
    np.testing.assert_array_equal(last.feed["state"], state[16:].reshape(2, 1, 4))


@pytest.mark.parametrize("form", ["file", "rows", "batches"])
def test_class_labels_travel_with_arrays(tmp_path, form):
    labels, model = np.array([2, 0, 1, 1, 0, 2]), classifier(shape=("batch", *SHAPE[1:]))
    for index, rows in enumerate({"file": [slice(6)], "rows": range(6), "batches": [slice(4), slice(4, 6)]}[form]):
        np.savez(tmp_path / f"{index}.npz", x=ROWS[rows], labels=labels[rows])
    path = tmp_path / "0.npz" if form == "file" else tmp_path
    source, blind = opened(path, model), opened(path, model, labels=False)
    assert source.labelled and [sample.class_index for sample in samples_of(source)] == labels.tolist()
    assert not blind.labelled and blind.sample_hashes() == source.sample_hashes()


def spoiled(value):
    row = ROWS[:1].astype(np.float64)
    row[0, 2, 1, 3] = value
    return row


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": spoiled(np.nan)}, r"a NaN at \[0, 2, 1, 3\]"),
        ({"x": spoiled(-np.inf)}, "an infinite value"),
        ({"x": spoiled(1e300)}, "float32 cannot hold"),
        ({"x": ROWS[:1, :, :1]}, r"shape \[1, 3, 1, 4\], but the model takes \[1, 3, 2, 4\]"),
        ({"x": ROWS[:1].transpose(0, 2, 3, 1)}, "channels before"),
        ({"x": ROWS[:0]}, "shape"),
        ({"image": ROWS[:1]}, "no array for input 'x'"),
        ({"x": np.array([{"a": 1}])}, "never unpickled"),
        ({"x": ROWS[:1].astype(complex)}, "complex"),
        ({"x": ROWS[:1], "label": 3}, "label 3.*3 classes"),
        ({"x": ROWS[:1], "label": [0, 1, 0]}, "one class index"),
        ({"x": ROWS[:1]}, "no `label`"),
    ],
)
def test_a_bad_feed_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", x=ROWS[:1], label=0)
    np.savez(tmp_path / "bad.npz", **{"label": 0, **arrays} if "`" not in message else arrays)
    with pytest.raises(InputError, match=rf"bad\.npz.*{message}"):
        list(opened(tmp_path, classifier(shape=SHAPE)))


def test_a_bad_row_of_one_file_is_named(tmp_path):
    np.save(tmp_path / "all.npy", np.concatenate([ROWS, spoiled(np.nan)]))
    with pytest.raises(InputError, match=r"all\.npy, sample 6: 'x' holds a NaN"):
        list(opened(tmp_path / "all.npy", passthrough(SHAPE)))


def test_inputs_must_be_complete_whole_and_equally_many(tmp_path):
    model = model_with(ids=((1, 2), np.int32), mask=((1, 2), bool))
    ones = np.ones((3, 2))
    for arrays, message in [
        ({"ids": ones}, "no array for input 'mask'"),
        ({"ids": ones, "mask": ones[:2]}, "different numbers of samples"),
        ({"ids": ones / 2, "mask": ones}, "int32 cannot hold"),
        ({"ids": np.full((3, 2), 1 << 40), "mask": ones}, "int32 cannot hold"),
    ]:
        np.savez(tmp_path / "all.npz", **arrays)
        with pytest.raises(InputError, match=message):
            list(opened(tmp_path / "all.npz", model))


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize("name", ["objects.npy", "renamed.npz", "feeds.pkl"])
def test_nothing_is_unpickled(tmp_path, name):
    planted = Planted(tmp_path / "ran")
    np.save(tmp_path / name, planted) if name == "objects.npy" else save_text(tmp_path / name, pickle.dumps(planted))
    with pytest.raises(InputError, match=name):
        list(opened(tmp_path / name, passthrough(SHAPE)))
    assert not planted.marker.exists()


@pytest.mark.parametrize(("module", "limit"), [(array_source, "MAX_SAMPLE_BYTES"), (array_files, "MAX_SPOOL_BYTES")])
def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    np.savez_compressed(tmp_path / "all.npz", x=ROWS)
    with pytest.raises(InputError, match=r"all\.npz.* over"):
        opened(tmp_path / "all.npz", passthrough(SHAPE))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@settings(max_examples=60)
@given(position=st.integers(0, 900), value=st.none() | st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused_cleanly(tmp_path, save, position, value):
    with (path := tmp_path / "all.npz").open("wb") as stream:
        save(stream, ROWS)
    raw = path.read_bytes()
    at = position % len(raw)
    path.write_bytes(raw[:at] if value is None else raw[:at] + bytes([value]) + raw[at + 1 :])
    try:
        rows = rows_of(opened(path, passthrough(SHAPE)))
    except InputError as error:
        assert "all.npz" in str(error)
    else:
        assert value is not None and rows.shape[1:] == SHAPE[1:] and np.isfinite(rows).all()
