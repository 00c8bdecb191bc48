import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.runtime.runner import OnnxRunner
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.qdq.prepare.rnn import ACTIVATIONS, DEFAULT_ACTIVATIONS, MAX_STEPS
from tests.graphs import Net, small_cnn
from tests.qdq.recurrent import GATES, recurrent

BOUNDED = ("Sigmoid", "Tanh", "HardSigmoid", "Softsign", "ScaledTanh")


@st.composite
def layers(draw, op):
    options = {
        "steps": draw(st.integers(1, 5)),
        "batch": draw(st.sampled_from([1, 3, "batch"])),
        "size": draw(st.integers(1, 5)),
        "hidden": draw(st.integers(1, 5)),
        "ports": [port for port in ("bias", "lengths", "h", "c", "peepholes") if draw(st.booleans())],
        "direction": draw(st.sampled_from(["forward", "reverse", "bidirectional"])),
        "seed": draw(st.integers(0, 99)),
    }
    if draw(st.booleans()):
        options["clip"] = draw(st.sampled_from([0.3, 2.0]))
    if op != "RNN":
        options["input_forget" if op == "LSTM" else "linear_before_reset"] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        count = 1 + (options["direction"] == "bidirectional")
        # Unbounded gates would let the state explode. ONNX Runtime's RNN reads one alpha and beta per direction.
        gates = [draw(st.sampled_from(BOUNDED))] * (op != "RNN")
        others = [draw(st.sampled_from(sorted(ACTIVATIONS))) for _ in DEFAULT_ACTIVATIONS[op][len(gates) :]]
        options["activations"] = names = (gates + others) * count
        for key in ("alpha", "beta"):
            needed = count if op == "RNN" else sum(key in ACTIVATIONS[name] for name in names)
            if needed:
                options[f"activation_{key}"] = [draw(st.sampled_from([0.2, 0.5, 0.7])) for _ in range(needed)]
    return options


def feed_for(model, steps, rows=2):
    rng = np.random.default_rng(0)
    shapes = {spec.name: [rows if dim == "batch" else dim for dim in spec.shape] for spec in model.inputs}
    return {
        name: rng.integers(1, steps + 1, shape, np.int32)
        if name == "lengths"
        else rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def assert_same_results(reference, candidate, feed):
    for wanted, got in zip(*(OnnxRunner(model).infer(feed).values() for model in (reference, candidate)), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-5)


def decompose(model):
    return rewritten(model, ["unroll-rnn"])


@pytest.mark.parametrize("op", GATES)
@settings(max_examples=40)
@given(data=st.data(), batch_first=st.booleans())
def test_it_matches_onnx_runtime(op, data, batch_first):
    options = data.draw(layers(op))
    # ONNX Runtime has no batch-first layout, so the reference transposes.
    reference = recurrent(op, batch_first="transposed" if batch_first else None, **options).model()
    source = recurrent(op, batch_first="layout" if batch_first else None, **options).model()
    result = decompose(source)
    assert op not in {node.op_type for node in result.model.nodes}
    assert (result.model.inputs, result.model.outputs) == (source.inputs, source.outputs)
    assert_same_results(reference, result.model, feed_for(source, options["steps"]))


@pytest.mark.parametrize("op", GATES)
def test_an_empty_sequence_gives_what_onnx_runtime_gives(op):
    model = recurrent(op, ports=("bias", "lengths", "h", "c")).model()
    assert_same_results(model, decompose(model).model, {**feed_for(model, 3), "lengths": np.array([0, 2], np.int32)})


def test_steps_share_their_weights_and_one_scale():
    result = decompose(recurrent("LSTM", steps=4, ports=("h", "c"), direction="bidirectional").model())
    gemms = [result.model.node[name] for name in result.forced_layers]
    assert (len(gemms), len({node.input[1] for node in gemms})) == (2 * 5, 4)
    assert [len(group) for group in result.shared_scales] == [4, 4]
    for group in result.shared_scales:
        assert len({node.input[1] for node in gemms if node.input[0] in group}) == 1
    assert sorted([*result.forced_layers, *result.kept_float]) == sorted(result.model.node)


def test_stacked_layers_with_unused_outputs():
    net = Net()
    x = net.input(shape=(3, "batch", 4))
    for _ in range(2):
        matrices = [net.const(net.rng.standard_normal((1, 12, 4))) for _ in "WR"]
        x = net.op("Squeeze", net.op("GRU", x, *matrices, hidden_size=4), net.ints([1]))
    model = net.output(x).model()
    result = decompose(model)
    assert "GRU" not in {node.op_type for node in result.model.nodes}
    assert_same_results(model, result.model, feed_for(model, 3))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"steps": "time"}, "not fixed"),
        ({"steps": MAX_STEPS + 1}, f"more than the {MAX_STEPS}"),
        ({"activations": ["Affine"]}, "Affine is unknown or lacks a parameter"),
    ],
)
def test_what_cannot_be_unrolled_stays_with_its_reason(options, reason):
    model = recurrent("RNN", **options).model()
    result = decompose(model)
    assert result.model is model
    assert reason in result.kept_float["rnn0"][1]


def test_weights_that_arrive_at_run_time_stay():
    net = Net()
    net.output(net.op("RNN", net.input(shape=(2, 1, 4)), *(net.input(name, (1, 4, 4)) for name in "WR"), hidden_size=4))
    assert decompose(net.model()).kept_float == {"rnn0": ("recurrent", "its weights are not constants")}


def test_a_model_without_recurrence_comes_back_itself():
    model = small_cnn().model()
    assert decompose(model).model is model


def test_activations_are_operators_or_are_spelled_out():
    assert all(onnx.defs.has(name) for name in ACTIVATIONS.keys() - {"Affine", "ScaledTanh"})
