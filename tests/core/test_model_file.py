import numpy as np
import onnx
import pytest
from onnx import helper

from pipeline.core.errors import InputError
from pipeline.core.graph import model_file
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model_file import load_model, save_model
from tests.graphs import Net, small_cnn
from tests.quantizing import outputs


def reverse(proto):
    nodes = list(proto.graph.node)[::-1]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)


def rename_all(name):
    def change(proto):
        for node in proto.graph.node:
            node.name = name

    return change


def weights_in_nodes(proto):
    proto.graph.node.extend(helper.make_node("Constant", [], [w.name], value=w) for w in proto.graph.initializer)
    proto.graph.ClearField("initializer")


def weights_as_inputs(proto):
    proto.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in proto.graph.initializer
    )


@pytest.mark.parametrize("change", [reverse, rename_all(""), rename_all("twin"), weights_in_nodes, weights_as_inputs])
def test_any_way_of_saving_loads_as_the_same_function(tmp_path, change):
    net = small_cnn()
    proto, feeds = net.proto(), [net.feed()]
    change(proto)
    onnx.save(proto, tmp_path / "m.onnx")
    model = load_model(tmp_path / "m.onnx")
    assert [spec.name for spec in model.inputs] == ["x"]
    assert len(model.node) == len(net.nodes)
    assert np.array_equal(outputs(model, feeds), outputs(net.model(), feeds))


def save_external(path, location="weights.bin"):
    onnx.save(small_cnn().proto(), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def test_the_digest_ignores_where_weights_are_stored(tmp_path):
    assert (
        load_model(save_external(tmp_path / "m.onnx")).digest
        == small_cnn().model().digest
        != small_cnn(1).model().digest
    )


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, how):
    (tmp_path / "in").mkdir()
    path = save_external(tmp_path / "in/m.onnx")
    outside = (tmp_path / "in/weights.bin").rename(tmp_path / "weights.bin")
    proto = onnx.load(path, load_external_data=False)
    if how == "link":
        (tmp_path / "in/weights.bin").symlink_to(outside)
    else:
        proto.graph.initializer[0].external_data[0].value = "../weights.bin" if how == "parent" else str(outside)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_model(path)


def test_truncated_weights_are_named(tmp_path):
    path = save_external(tmp_path / "m.onnx")
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(InputError, match=r"weights\.bin.*truncated"):
        load_model(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "truncated"),
        (b"version https://git-lfs.example/spec", "git lfs pull"),
        (b"PK\x03\x04", "Export it to ONNX"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=words):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(("tensor", "words"), [("conv3_out", "cycle"), ("nowhere", "nothing defines")])
def test_a_broken_graph_is_refused(tensor, words):
    proto = small_cnn().proto()
    proto.graph.node[0].input[0] = tensor
    with pytest.raises(InputError, match=words):
        model_file.from_proto(proto)


def test_large_weights_are_saved_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "EXTERNAL_DATA_BYTES", 1000)
    model = small_cnn().model()
    assert [path.name for path in save_model(model, tmp_path / "m.onnx")] == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert load_model(tmp_path / "m.onnx").digest == model.digest


def test_an_edit_keeps_what_graphsurgeon_drops():
    proto = small_cnn().proto()
    proto.doc_string, proto.model_version, proto.graph.node[0].doc_string = "about", 7, "first"
    helper.set_model_props(proto, {"names": "{0: 'café'}"})
    edited = Editor(model_file.from_proto(proto)).finish()
    assert (edited.proto.doc_string, edited.proto.model_version, edited.nodes[0].doc_string) == ("about", 7, "first")
    assert edited.metadata_value("names") == {0: "café"}


def test_depth_needs_no_recursion():
    net = Net()
    x = net.input()
    for index in range(3000):
        net.nodes.append(helper.make_node("Neg", [x], [x := f"t{index}"]))
    assert len(Editor(net.output(x).model()).finish().extract([x]).nodes) == 3000


def test_editing_a_model_leaves_it_as_it_was():
    net = Net()
    one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
    model = net.output(net.op("ConstantOfShape", net.op("Shape", net.input()), value=one)).model()
    before = model.proto.SerializeToString()
    Editor(model).finish()
    assert model.proto.SerializeToString() == before
