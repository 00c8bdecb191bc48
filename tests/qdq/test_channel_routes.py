import numpy as np
import pytest

import pipeline
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model_file import load_model
from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from pipeline.qdq.channels import apply_channel_factors, channel_regions
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.verify.diagnose.diagnosis import _extra_nodes, _steps
from pipeline.verify.diagnose.tracing import Tracer
from tests.graphs import Net
from tests.quantizing import Job, placed, sqnr

SPREAD = np.geomspace(0.2, 12, 16).reshape(-1, 1, 1, 1)


def uneven_block(ending=lambda net, tensor: None):
    """Channels of very different ranges that matter equally, through Split, a residual Add, MaxPool and Concat."""
    net = Net()
    wide = net.silu(net.input(), cout=32, weight=np.concatenate([net.kernel() * SPREAD] * 2), bias=np.zeros(32))
    left, right = net.op("Split", wide, outputs=2, axis=1)
    inner = net.silu(right, weight=net.kernel() * SPREAD / SPREAD.reshape(1, -1, 1, 1))
    pooled = net.op("MaxPool", net.op("Add", right, inner), kernel_shape=[3, 3], pads=[1] * 4)
    weight = np.concatenate([net.kernel(k=1) / SPREAD.reshape(1, -1, 1, 1) for _ in range(2)], 1)
    ending(net, left)
    return net.output(net.conv(net.op("Concat", left, pooled, axis=1), 32, 16, k=1, weight=weight))


@pytest.mark.parametrize(
    ("ending", "free"),
    [
        (lambda net, tensor: None, 32),
        (lambda net, tensor: net.output(tensor), 16),
        (lambda net, tensor: net.output(net.op("Exp", net.op("Neg", tensor))), 16),
    ],
    ids=["closed", "an output", "another operator"],
)
def test_any_factors_keep_the_float_function(ending, free):
    net = uneven_block(ending)
    model = prepare(net.model()).model
    (region,) = channel_regions(model, placed(net))
    assert region.factor_count == free
    editor = Editor(model)
    apply_channel_factors(editor, region, net.rng.uniform(0.1, 10, free).astype(np.float32))
    assert sqnr(model, editor.finish(), [net.feed()]) > 100


@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_factors_remove_noise_and_replay(tmp_path, float_type):
    job = Job(uneven_block(), tmp_path, count=64)
    result, plain = (job.on_11(name, without=["search", name], float=float_type) for name in ("search", "ranges"))
    assert job.sqnr(result) > job.sqnr(plain) + 2
    again = pipeline.quantize(job.model, plan=result.folder / "plan.json", out=tmp_path / "again")
    assert again.model.read_bytes() == result.model.read_bytes()


def test_a_diagnosis_does_not_blame_the_factors(tmp_path):
    job = Job(uneven_block(), tmp_path)
    result, source = job.on_11(without="search"), job.net.model()
    (rescaling,) = result.plan.rescalings
    tracer = Tracer(
        source, load_model(result.model), open_source(job.calib, source, Recipe(), "val"), rescaling.tensors
    )
    tracer.trace(tracer.counterpart)
    assert [node.name for step in _steps(tracer) for node in _extra_nodes(tracer, step)] == []
