import copy
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline import InputError, quantize, run
from pipeline.core.graph.model_file import load_model
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.qdq.lint.rules import lint

ROOT = Path(__file__).parents[2]


def test_without_torch_the_import_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import pipeline.eager"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert said.splitlines()[-1].endswith("Install trt-pipeline with its `torch` extra.")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def eager(torch):
    from pipeline import eager

    return eager


@pytest.fixture(scope="module")
def nets(torch):
    from tests.eager import nets

    return nets


def observed(eager, module, batches, **options):
    watched = eager.observe(module, **options)
    for batch in batches:
        watched(batch)
    return watched


def quantized(folder, eager, module, batches, **options):
    eager.export(module, batches[0][:1], folder / "float.onnx")
    return quantize(folder / "float.onnx", calib=batches, effort="fast", out=folder / "onnx", **options)


@pytest.mark.parametrize("method", ["max", "percentile", "entropy", "mse"])
def test_thresholds_are_those_of_the_onnx_path(method, eager, nets, tmp_path):
    module, batches = nets.residual(), nets.images()
    found = eager.thresholds(observed(eager, module, batches, method=method))
    plan = quantized(tmp_path, eager, module, batches, method=method, float="fp32").plan  # FP16 rounds the scales
    for layer in ("stem", "inner", "mix"):
        data, weight = (plan.quantizers[plan.nodes[f"/{layer}/Conv"].inputs[port]] for port in (0, 1))
        assert len(data.tensors) > 1 or found[layer].input == pytest.approx(
            127 * data.scale, rel=1e-2 if method != "max" else 1e-5
        )
        assert layer != "mix" or found[layer].weights["weight"] == pytest.approx(127 * np.array(weight.scale), rel=1e-5)


def test_observing_changes_nothing_and_handles_awkward_layers(eager, nets, torch, tmp_path, caplog):
    module, x = nets.Awkward(), torch.tensor([[-8.0, 1.0]])
    before = copy.deepcopy(vars(module.twice))
    watched = eager.observe(module, method={"*": "kl", torch.nn.ReLU: "absmax", "tw*": "max", "Split": "max"})
    assert torch.equal(watched(x.clone())["y"], module(x.clone())["y"])
    assert vars(module.twice).keys() == before.keys() and not module.twice._forward_hooks
    found = eager.thresholds(watched)
    assert (found["twice"].calls, found["twice"].input, found["twice"].output) == (2, 16, 32)
    assert (found["act"].input, found["act"].output) == (32, 4)  # in place
    assert (found["split"].inputs, found["split"].outputs) == ({"values": 4}, {"0": 4, "1.half": 2})
    assert found.never_ran == ["idle"] and "idle" in caplog.text
    found.save(tmp_path / "found.json")
    assert (
        eager.load_thresholds(tmp_path / "found.json")
        == found
        == eager.load_thresholds(ROOT / "tests/formats/module-thresholds.json")
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_observed_and_converted(dtype, eager, nets, torch):
    kind, batches = getattr(torch, dtype), nets.images(2)
    half = observed(eager, nets.residual().to(kind), [batch.to(kind) for batch in batches], method="max")
    full = observed(eager, nets.residual(), batches, method="max")
    assert eager.thresholds(half)["mix"].input == pytest.approx(eager.thresholds(full)["mix"].input, rel=0.03)
    assert eager.convert(half)(batches[0].to(kind)).dtype == kind


def test_mistakes_are_named(eager, nets):
    module = nets.residual()
    for call, words in (
        (lambda: eager.observe(module, method="median"), "Choose among"),
        (lambda: eager.observe(module, method={"nowhere": "max"}), "'nowhere'"),
        (lambda: eager.thresholds(module), "not being observed"),
        (lambda: eager.convert(eager.observe(module)), "has not run"),
        (lambda: eager.observe(eager.observe(module)), "already observed"),
    ):
        with pytest.raises(InputError, match=words):
            call()


def test_rounding_is_onnxs_and_gradients_pass_straight_through(torch):
    from pipeline.eager.fake_quant import FakeQuantizer

    quantizer, values = (
        FakeQuantizer(np.array(0.5), is_weight=False),
        torch.tensor([0.25, 0.75, -0.3, 99, -99], requires_grad=True),
    )
    rounded = quantizer(values)
    rounded.sum().backward()
    assert (rounded.tolist(), values.grad.tolist()) == ([0, 1, -0.5, 63.5, -64], [1, 1, 1, 0, 0])
    assert quantizer.log_gain.grad.item() == pytest.approx(0.5 * (-0.5 + 0.5 - 0.4 + 127 - 128), abs=1e-4)
    quantizer.log_gain.data.fill_(-1e9)
    assert quantizer.step > 0


def test_the_converted_module_trains_saves_and_loads(eager, nets, torch):
    batches = nets.images()
    watched = observed(eager, nets.residual(), batches)
    converted, fresh = eager.convert(watched).train(), eager.convert(watched)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in converted.modules())
    optimizer = torch.optim.Adam(converted.parameters(), 1e-2)
    converted(batches[0]).square().mean().backward()
    optimizer.step()
    before, after = fresh.state_dict(), converted.state_dict()
    assert {name.rpartition(".")[2] for name in after if not torch.equal(before[name], after[name])} == {
        "weight",
        "bias",
        "log_gain",
    }
    torch.save(after, stream := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert torch.equal(fresh(batches[1]), converted.eval()(batches[1]))


def test_what_was_trained_is_what_runs(eager, nets, torch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    module, batches = nets.residual(), nets.images()
    usual = quantized(tmp_path, eager, module, batches, fp32=["/mix/Conv"])
    converted = eager.convert(observed(eager, module, batches), batches[0][:1], plan=tmp_path / "onnx")
    with torch.no_grad():
        for each in converted.trt_quantizers.parameters():
            each.add_(0.1)
    path = eager.export(converted, batches[0][:1], tmp_path / "trained.onnx")
    assert not lint(load_model(path))
    report = run(path, calib=batches, val=batches, out=tmp_path / "out")
    assert (report.passed, report.evidence) == (True, "built")
    plan = quantize(path, calib=batches, effort="fast", out=tmp_path / "again").plan
    assert {each.method for each in plan.active_quantizers().values()} == {"trained"}
    assert plan.int8_share == usual.plan.int8_share and sum(node.rule == "skip" for node in plan.nodes.values()) == 1
    x = batches[1]

    def simulated(folder):
        runner = OnnxRunner(load_model(tmp_path / folder / "model.int8.onnx"))
        return np.concatenate([runner.infer({"input": row[None].numpy()})["output0"] for row in x])

    quantize(path, calib=batches, float="fp32", out=tmp_path / "fp32")
    with torch.no_grad():
        trained, exact = converted(x).numpy(), module(x).numpy()
    error = np.square(trained - exact).sum()
    assert np.square(simulated("fp32") - trained).sum() < 0.01 * error
    assert np.square(simulated("out") - exact).sum() < 1.1 * error  # FP16 flips some codes, but adds no error


def test_tied_tensors_share_one_trained_scale(eager, nets):
    quantizers = eager.convert(observed(eager, nets.residual(), nets.images())).trt_quantizers
    by_layer = {(site.module, site.kind, port): name for (site, port), name in quantizers.names.items()}
    assert by_layer["inner", "layer", 0] == by_layer["", "add", 1] == by_layer["mix", "layer", 0]
    assert ("head", "layer", 0) not in by_layer


def test_a_module_that_cannot_be_traced_says_what_is_missing(eager, nets, caplog):
    converted = eager.convert(observed(eager, nets.Untraceable(), nets.images(2)))
    assert "no skip edge or tied scale" in converted.trt_quantizers.unplaced[0] in caplog.text
    assert len(converted.trt_quantizers.by_name) == 2


def test_finetuning_removes_error_on_other_images(eager, nets, torch):
    module, batches, other = nets.residual(), nets.images(16), nets.images(4, seed=1)
    converted = eager.convert(observed(eager, module, batches, method="percentile", percentile=99))
    kept = copy.deepcopy(module.state_dict())

    def error():
        return sum((converted(x) - module(x)).square().sum().item() for x in other)

    before, result = error(), eager.finetune(converted, module, iter(batches), epochs=3, rate=3)
    assert error() < before / 2 and result.after < result.before
    assert all(torch.equal(kept[name], value) for name, value in module.state_dict().items())


def test_training_starts_as_the_plans_own_model(eager, nets, torch, tmp_path, monkeypatch):
    from pipeline.quantization.passes import offsets, ranges, rescaling

    monkeypatch.setattr(offsets, "ERROR_PER_TIME", -1)
    for kind in (ranges.ChannelRanges, rescaling.RescalingPass):
        monkeypatch.setattr(kind, "least_gain", 2)
    torch.manual_seed(0)
    module, batches, x = nets.Smooth().eval(), nets.images(16), nets.images(1, seed=1)[0]
    eager.export(module, x[:1], tmp_path / "float.onnx")
    options = {"trt_version": "rtx", "precision": "int8", "float": "fp32", "min_int8": 0.9}
    plan = quantize(tmp_path / "float.onnx", calib=batches, out=tmp_path / "start", **options).plan
    assert {each.technique for each in plan.rescalings} == {"equalization", "ranges"}
    assert any(each.offsets for each in plan.active_quantizers().values())

    converted = eager.convert(observed(eager, module, batches[:1]), x[:1], plan=tmp_path / "start")
    trained = eager.export(converted, x[:1], tmp_path / "trained.onnx")
    assert not lint(load_model(trained))
    quantize(trained, calib=batches, out=tmp_path / "again", **options)

    def simulated(path):
        runner = OnnxRunner(load_model(path))
        return np.concatenate([runner.infer({"input": row[None].numpy()})["output0"] for row in x])

    start = simulated(tmp_path / "start/model.int8.onnx")
    with torch.no_grad():
        live, error = converted(x).numpy(), np.square(start - module(x).numpy()).sum()
    for found in (live, simulated(trained), simulated(tmp_path / "again/model.int8.onnx")):
        assert np.square(found - start).sum() < 0.05 * error


def test_a_transformer_starts_with_its_plans_factors(eager, nets, torch, tmp_path):
    torch.manual_seed(0)
    module, (x, *batches) = nets.Encoder().eval(), torch.randn(17, 1, 64, 32)
    eager.export(module, x, tmp_path / "float.onnx")
    result = quantize(tmp_path / "float.onnx", calib=batches, out=tmp_path / "start", float="fp32", min_int8=0.6)
    assert "outliers" in {each.technique for each in result.plan.rescalings}
    watched = observed(eager, module, batches)
    converted = eager.convert(watched, plan=tmp_path / "start")
    (exported,) = (
        OnnxRunner(load_model(eager.export(converted, x, tmp_path / "t.onnx"))).infer({"input": x.numpy()}).values()
    )
    with torch.no_grad():
        live, plain, exact = (each(x).numpy() for each in (converted, eager.convert(watched), module))
    error = np.square(live - exact).sum()
    assert np.square(exported - live).sum() < 0.05 * error < 0.005 * np.square(plain - exact).sum()


def test_a_plan_for_other_weights_gives_only_its_placement(eager, nets, caplog, tmp_path):
    module, batches = nets.residual(), nets.images(2)
    quantized(tmp_path, eager, module, batches, fp32=["/mix/Conv"])
    module.inner.weight.data *= 2
    converted = eager.convert(observed(eager, module, batches), batches[0][:1], plan=tmp_path / "onnx")
    assert "only the placement" in caplog.text
    assert {site.module for site, _ in converted.trt_quantizers.names if site.kind == "layer"} == {"stem", "inner"}


def test_training_that_does_harm_is_undone(eager, nets, torch):
    module, batches = nets.residual(), nets.images(16)
    converted = eager.convert(observed(eager, module, batches))
    start = copy.deepcopy(converted.state_dict())
    result = eager.finetune(converted, module, batches, epochs=1, rate=3000)
    assert (result.kept, result.after) == (0, result.before) and result.errors[1] > result.before
    assert all(torch.equal(start[name], value) for name, value in converted.state_dict().items())


def test_an_epoch_is_kept_only_for_a_sure_gain_that_spares_the_scores(eager):
    from pipeline.eager.distillation import _sure_gain

    start = np.ones((4, 2))
    assert _sure_gain(start, start * [0.8, 0.9]) == pytest.approx(0.3)
    assert _sure_gain(start, start * [0.1, 1.1]) == 0
    assert _sure_gain(start, start * [[0.5], [1.4], [0.6], [1.3]]) == 0


def test_a_box_counts_by_its_score(eager, torch):
    from pipeline.eager.distillation import dense_noise

    wanted = torch.tensor([[[30.0, 50.0], [0.8, 0.0]]])  # a coordinate and a score, for an object and for background
    on_object, on_background = torch.eye(4)[:2].reshape(2, 1, 2, 2)
    assert dense_noise(wanted + on_object, wanted).tolist() == pytest.approx([0, 0.8 / 4])
    assert dense_noise(wanted + on_background, wanted).tolist() == [0, 0]
    assert dense_noise(wanted + 0.1, wanted)[0].item() == pytest.approx(0.01 / 2)
    assert dense_noise((wanted, wanted + 2), (wanted, wanted + 2)) is None  # the second output would go unjudged


def test_the_docs_page_runs(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/pytorch.md").read_text(encoding="utf-8"), re.S | re.M
    ):
        exec(block, names)
    assert names["report"].passed
