import pytest

from pipeline.build.job import timing_cache_copy
from pipeline.core.destination import replacing_only_ours
from pipeline.core.errors import InputError


def test_a_data_file_in_the_way_stops_the_whole_write(tmp_path):
    (tmp_path / "a.onnx.data").write_text("mine")
    with pytest.raises(InputError, match="Move it"), replacing_only_ours(tmp_path / "a.onnx", lambda _: False) as new:
        new.write_text("graph")
        new.with_name("a.onnx.data").write_text("weights")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.onnx.data": "mine"}


@pytest.mark.parametrize(("before", "after"), [("", "ftrt new"), ("ftrt old", "ftrt new"), ("my notes", "my notes")])
def test_only_a_timing_cache_is_replaced_by_one(tmp_path, caplog, before, after):
    (tmp_path / "cache").write_text(before)
    with timing_cache_copy(tmp_path / "cache") as copy:
        assert copy.read_text() == before
        copy.write_text("ftrt new")
    assert (tmp_path / "cache").read_text() == after
    assert ("left as it is" in caplog.text) == (before == after)
