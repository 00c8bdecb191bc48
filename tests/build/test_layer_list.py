"""The inspector's layouts as NVIDIA documents them. RTX's log is tested on the real builder, in the build stage."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.build.layer_list import from_inspector, from_log
from pipeline.core.engine import activation_bytes, kernels

INT8_SENTENCE = "Thirty-two wide channel vectorized row major Int8 format"


def entry(name="conv", kind="CaskConvolution", types=({"Format/Datatype": INT8_SENTENCE},) * 2, **more):
    ports = [{"Name": "t", "Dimensions": [1, 4, 2, 2], **typed} for typed in types]
    return {"Name": name, "LayerType": kind, "Inputs": ports[:1], "Outputs": ports[1:], **more}


def read(*entries):
    return from_inspector(json.dumps({"Layers": entries}))


@pytest.mark.parametrize(
    ("typed", "more", "precision"),
    [
        ({"Format/Datatype": INT8_SENTENCE}, {}, "int8"),
        ({"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}, {}, "fp16"),
        ({"Format/Datatype": "Row major linear FP32"}, {}, "fp32"),
        ({"Format/Datatype": "Half"}, {}, "fp16"),
        ({"Format": "Linear", "Datatype": "BFloat16"}, {}, "bf16"),
        ({"Format": "Linear", "Datatype": "FP8"}, {}, "fp8"),
        ({"Format/Datatype": "N/A due to dynamic shapes"}, {"Weights": {"Type": "Int8", "Count": 9}}, "int8"),
        ({"Format/Datatype": "N/A due to dynamic shapes"}, {"TacticName": "sm80_xmma_gemm_f16f16_f16f32"}, "fp16"),
        ({"Format/Datatype": "N/A due to dynamic shapes"}, {}, "unknown"),
    ],
)
def test_a_product_has_the_precision_of_its_first_input(typed, more, precision):
    (layer,) = read(entry(types=(typed, {"Format/Datatype": "Float"}), **more))
    assert (layer.role, layer.precision) == ("product", precision)


@pytest.mark.parametrize(
    ("name", "metadata", "nodes"),
    [
        ("x", "[ONNX Layer: a[0]]\x1e[ONNX Layer: b]\x1f[ONNX Layer: c][ONNX Layer: d]", ["a[0]", "b", "c", "d"]),
        (
            "w + /a/Conv + PWN(PWN(/a/Sigmoid), /a/Mul) || b [profile 1]",
            "",
            ["w", "/a/Conv", "/a/Sigmoid", "/a/Mul", "b"],
        ),
        ("Reformatting CopyNode for Input Tensor 0 to conv + relu", "", []),
    ],
)
def test_nodes_come_from_the_metadata_or_else_from_the_name(name, metadata, nodes):
    assert read(entry(name, Metadata=metadata))[0].nodes == nodes


def test_kernels_and_bytes_count_one_profile_and_no_plumbing():
    widening = ({"Format/Datatype": "Int8"}, {"Format/Datatype": "Float"})
    layers = read(entry(types=widening), entry(kind="NoOp"), entry(kind="Myelin"), entry("conv [profile 1]"), entry())
    assert [layer.role for layer in kernels(layers)] == ["product", "opaque"]
    assert activation_bytes(layers) == 16 * (1 + 4 + 1 + 1)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"Layers": []}', '{"Layers": ["conv"]}', '{"Layers": [{"Name": "a"}]}']
)
def test_anything_else_is_unreadable(text):
    assert from_inspector(text) is None


@given(st.text())
def test_a_log_in_another_layout_is_unreadable(text):
    assert from_log([f"Layers:\n{text}"]) is None
