import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.execution.engine_file import is_engine, read_engine, with_ultralytics_header
from tests.graphs import Net, small_cnn

CLASSIC = b"ftrt" + bytes(20) + bytes([10, 3, 0, 26])
RTX = b"vtrt" + bytes(20) + bytes([1, 7, 1, 116])


def exported():
    net = Net()
    net.metadata = {"names": "{0: 'café', 1: 'dog'}", "stride": "32", "version": "8.4", "args": "{'nms': False}"}
    return net.output(net.op("Relu", net.input("images", (2, 3, 32, 64)))).model()


def test_the_header_is_a_length_and_json_and_is_never_doubled(tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(CLASSIC)
    for _ in range(2):
        path.write_bytes(content := with_ultralytics_header(path, exported()))
    end = 4 + int.from_bytes(content[:4], "little")
    assert content[end:] == read_engine(path).engine == CLASSIC and is_engine(path)
    assert (
        json.loads(content[4:end])
        == read_engine(path).metadata
        == {
            **{"names": {"0": "café", "1": "dog"}, "stride": 32, "version": "8.4", "args": {"nms": False}},
            **{"batch": 2, "imgsz": [32, 64]},
        }
    )


@pytest.mark.parametrize(
    ("engine", "model", "expected"),
    [(RTX, exported(), "only classic"), (CLASSIC, small_cnn().model(), "no Ultralytics export")],
)
def test_what_ultralytics_could_not_load_gets_no_header(tmp_path, engine, model, expected):
    (tmp_path / "model.engine").write_bytes(engine)
    with pytest.raises(InputError, match=expected):
        with_ultralytics_header(tmp_path / "model.engine", model)


def test_an_onnx_file_is_no_engine(tmp_path):
    assert not is_engine(small_cnn().save(tmp_path / "model.onnx"))


@given(st.integers(0, 40), st.binary(max_size=40).filter(lambda content: b"trt" not in content))
def test_damaged_files_are_named(tmp_path, length, content):
    (tmp_path / "model.engine").write_bytes(length.to_bytes(4, "little") + b"{" + content)
    with pytest.raises(InputError, match="not a TensorRT engine"):
        read_engine(tmp_path / "model.engine")
