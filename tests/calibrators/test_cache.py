from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.calibrators.threshold_file import cache_text, parse_cache, read_thresholds
from pipeline.core.errors import InputError

HEADER = "TRT-100300-MinMaxCalibration\n"
NAMES = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"]), min_size=1)


def test_the_stored_number_is_the_scale():
    assert cache_text({"images": 1.0}) == "TRT-8601-EntropyCalibration2\nimages: 3c010204\n"


@given(st.dictionaries(NAMES, st.floats(1e-20, 1e30), min_size=1))
def test_any_names_and_thresholds_come_back(thresholds):
    assert parse_cache(cache_text(thresholds), "cache") == pytest.approx(thresholds, rel=1e-6, abs=0)


@given(st.text(st.sampled_from("ab: 03cf7-\n\t"), max_size=40))
def test_any_text_gives_thresholds_or_a_message(text):
    try:
        assert all(0 < threshold < float("inf") for threshold in parse_cache(HEADER + text, "cache").values())
    except InputError as error:
        assert str(error).startswith("cache")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_cache_as_tensorrt_and_editors_leave_it(tmp_path, encoding):
    text = f"{HEADER}input:0: 3C010204 \n\n(Unnamed Layer* 3) [Shuffle]_output: 3f800000\ndead: 0\nmask: 7f800000"
    (tmp_path / "calib.cache").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    wanted = {"input:0": 1.0, "(Unnamed Layer* 3) [Shuffle]_output": 127.0}
    assert read_thresholds(tmp_path / "calib.cache") == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a TensorRT calibration cache"),
        ("x: 3c010204", "not a TensorRT calibration cache"),
        (HEADER, "holds no scales"),
        (f"{HEADER}x: 3c01", "line 2"),
        (f"{HEADER}x: 0.5", "line 2"),
        (f"{HEADER}x: bc010204", "line 2"),
        (f"{HEADER}x: 7fc00000", "line 2"),
        (f"{HEADER}x: 3c010204\nx: 3d010204", "line 3: tensor 'x' has a second scale"),
    ],
)
def test_a_damaged_cache_is_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_cache(text, "cache")


def test_a_dead_tensor_gets_a_positive_scale_and_a_broken_name_is_refused():
    assert cache_text({"dead": 0.0}).endswith("dead: 3c010204\n")
    with pytest.raises(InputError, match="line break"):
        cache_text({"a\nb": 1.0})


def test_the_committed_sample_opens():
    assert read_thresholds(Path(__file__).parents[1] / "formats" / "calibration.cache")["x"] == pytest.approx(1.0)
