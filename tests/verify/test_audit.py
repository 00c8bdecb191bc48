import numpy as np
import onnx
import pytest

from pipeline.core.engine import EngineLayer, Port
from pipeline.core.graph.operators import EXACT_OPS, SHAPE_OPS
from pipeline.qdq.read.as_plan import read_plan
from pipeline.verify.engine.audit import audit
from tests.graphs import Net
from tests.standins.models import half_net, qdq_net


def layer(nodes, precision, role="product", name="layer", profile=0):
    ports = [Port(name="t", dtype=precision)]
    return EngineLayer(
        name=name, kind="", role=role, precision=precision, nodes=nodes, inputs=ports, outputs=ports, profile=profile
    )


def audited(*layers, net=None):
    model = (net or qdq_net()).model()
    return audit(read_plan(model), model, list(layers))


AS_PLANNED = [layer(["conv0", "relu0"], "int8"), layer(["conv1"], "int8"), layer(["conv2"], "fp32")]


def test_operator_names_exist():
    assert all(map(onnx.defs.has, (*EXACT_OPS, *SHAPE_OPS)))


def test_the_kernel_that_adds_a_bias_does_not_decide_the_precision_of_a_conv():
    checked = audited(*AS_PLANNED, layer(["conv1", "relu1"], "fp32", "other"))
    assert checked.passed and (checked.nodes["conv1"].built, checked.nodes["relu0"].built) == ("int8", "fused")


@pytest.mark.parametrize(
    ("conv", "step", "same_input", "status"),
    [(2, "Mul", True, "pass"), (1, "Mul", True, "fail"), (2, "Move", True, "unknown"), (2, "Mul", False, "unknown")],
)
def test_a_conv_that_is_written_out_as_products_is_found_by_its_input(conv, step, same_input, status):
    tensor = qdq_net().model().node[f"conv{conv}"].input[0] if same_input else "other"
    unrolled = layer([], "fp32", "other", f"__myl_SlicSlic{step}{step}Add_myl0_9")
    unrolled.inputs = [Port(name=f"{tensor}.1_myl0", dtype="fp32")]
    assert audited(*AS_PLANNED[:conv], unrolled, *AS_PLANNED[conv + 1 :]).status == status


@pytest.mark.parametrize(
    ("layers", "status", "words"),
    [
        ([*AS_PLANNED[:2], layer(["conv2"], "int8")], "fail", "conv2 was planned in FP32 but runs in INT8"),
        ([*AS_PLANNED[:2], layer(["conv2"], "fp16")], "fail", "conv2 was planned in FP32 but runs in FP16"),
        ([layer(["conv0"], "fp8"), *AS_PLANNED[1:]], "fail", "conv0 was planned in INT8 but runs in FP8"),
        ([layer(["conv0"], "int8", "other"), *AS_PLANNED[1:]], "fail", "conv0 was planned in INT8 but runs in FP32"),
        ([*AS_PLANNED, layer(["conv1"], "fp32", profile=1)], "fail", "conv1 was planned in INT8"),
        (AS_PLANNED[1:], "unknown", "conv0 is in no engine layer"),
        (
            [layer([], "unknown", "opaque", "{ForeignNode[conv0...conv1]}"), AS_PLANNED[2]],
            "unknown",
            "conv1 is in a layer",
        ),
        ([], "unknown", "could not be read"),
    ],
)
def test_faults_are_named(layers, status, words):
    checked = audited(*layers)
    assert (checked.status, checked.passed) == (status, False) and words in checked.summary()


@pytest.mark.parametrize(
    ("op", "name", "passed"),
    [
        ("Exp", "Exp", False),
        ("Exp", "CastExpCast", True),
        ("Sigmoid", "SigmCast", False),
        ("Relu", "Relu", True),
        ("Exp", "__myl_CasExpCas_myl0_1", True),
        ("Sigmoid", "__myl_TanCasSigCas_myl0_1", True),
        ("Sigmoid", "__myl_SigCasExpCas_myl0_1", False),
        ("Sigmoid", "__myl_CastSiluCast_myl0_1", True),
        ("Sigmoid", "__myl_SiluCastExpCast_myl0_1", False),
        ("Sigmoid", "__myl_SilMulMinMaxRouCas_myl0_1", False),
        ("Softmax", "__myl_MaxrSubExpSumDivCastLog_myl0_1", False),
        ("Softsign", "__myl_AbsAddDivCast_myl0_1", False),
        ("Softsign", "__myl_CastAbsAddDivCast_myl0_1", True),
    ],
)
def test_fp32_arithmetic_without_weights_must_stay_fp32(op, name, passed):
    net = Net()
    net.output(net.op(op, net.input(), name="tail"))
    assert audited(layer(["tail"], "fp16", "other", name), net=net).passed == passed


def region(nodes, dtype="fp32"):
    """TensorRT 8.6 lists a compiled region as one layer."""
    return layer(nodes, dtype, "opaque").model_copy(update={"precision": "unknown", "kind": "Myelin"})


def test_a_float_layer_in_a_compiled_region_is_fp32_where_the_build_has_no_fp16():
    checked = audited(*AS_PLANNED[:2], region(["conv2"]))
    assert checked.passed and checked.nodes["conv2"].built == "fp32"


def test_a_compiled_region_hides_what_the_builder_was_free_to_choose():
    assert list(audited(AS_PLANNED[0], region(["conv1", "conv2"])).unknown) == ["conv1"]
    assert list(audited(*AS_PLANNED[:2], region(["conv2"], "fp16")).unknown) == ["conv2"]
    assert list(audited(region(["conv0"]), net=half_net()).unknown) == ["conv0"]


def test_either_float_type_in_a_compiled_region_meets_an_fp16_plan():
    net = Net()
    product = net.op("MatMul", net.input(shape=(1, 4), dtype=np.float16), net.const(np.ones((4, 4)), np.float16))
    assert audited(region(["matmul0"], "fp16"), net=net.output(product, dtype=np.float16)).passed


@pytest.mark.parametrize(
    ("name", "reads", "built"),
    [
        ("__myl_MulSum_myl4_1", "int8", "int8"),
        ("__myl_CasMulMulSum_myl4_1", "int8", "int8"),
        ("__myl_MulMinMaxRounCastCastMulMulSum_myl4_1", "fp32", "int8"),
        ("__myl_MulSum_myl4_1", "fp32", "fp32"),
        ("__myl_MulSumMulMinMaxRounCast_myl4_1", "fp32", "fp32"),
        ("__myl_CastMul_myl4_1", "int8", "fp32"),
    ],
)
def test_a_small_int8_gemm_may_run_as_a_sum_of_products(name, reads, built):
    net = Net()
    net.output(net.op("MatMul", net.qdq(net.input(shape=(1, 32)), 0.04), net.qdq(net.const(np.ones((32, 4))), 0.04)))
    kernel = layer(["matmul0"], "fp32", "other", name)
    kernel.inputs = [Port(name="x", dtype=reads)]
    checked = audited(kernel, layer(["matmul0"], "fp32", "other", "__myl_Add_myl4_2"), net=net)
    assert (checked.nodes["matmul0"].built, checked.passed) == (built, built == "int8")
