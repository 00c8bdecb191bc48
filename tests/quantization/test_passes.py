from dataclasses import dataclass

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model_file import load_model
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.prepare.rewrites import REWRITES, of_model, prepare
from pipeline.qdq.write.render import render
from pipeline.quantization import sequence
from pipeline.quantization.passes.budget import BudgetCheck
from pipeline.quantization.passes.fallback import FallbackSearch
from pipeline.quantization.passes.offsets import Offsets
from pipeline.quantization.passes.scales import Scales
from pipeline.quantization.state import Pass
from tests.graphs import small_cnn
from tests.quantizing import Job


@dataclass(frozen=True)
class WidenInput(Pass):
    """A whole pass. It reads an option, asks for a tensor's statistics and edits the plan."""

    standard_only = True
    switch = "widen"

    max_batch: int

    def observed_tensors(self, state):
        return ["conv0_out"]

    def run(self, state):
        state.plan.quantizers["activation:x"].scale = self.max_batch * state.observed.stats["conv0_out"].amax / 2**14


@pytest.fixture
def job(tmp_path, monkeypatch):
    passes = list(sequence.PASSES)
    passes.insert(passes.index(Scales) + 1, WidenInput)
    monkeypatch.setattr(sequence, "PASSES", passes)
    return Job(small_cnn(), tmp_path)


def input_scale(job, **options):
    model = load_model(job.quantize(min_retention=0, min_sqnr=-200, float="fp32", **options).model)
    return float(model.weights[model.consumers("x")[0].input[1]])


def test_a_new_pass_reaches_the_model_and_its_options_the_cache_key(job):
    assert input_scale(job, max_batch=64) == 2 * input_scale(job, max_batch=32)


@pytest.mark.parametrize("options", [{"effort": "fast"}, {"without": "widen"}])
def test_effort_and_without_filter_the_list(job, options):
    assert input_scale(job, max_batch=64, **options) == input_scale(job, max_batch=32, **options)


def test_an_unknown_pass_is_refused_with_the_known_ones(job):
    with pytest.raises(InputError, match=r"'widn'.*offsets, widen, rounding"):
        job.quantize(without="widn")


@pytest.mark.parametrize(("earlier", "later"), [(Offsets, Scales), (BudgetCheck, FallbackSearch)])
def test_a_wrong_order_is_refused(job, earlier, later):
    sequence.PASSES.remove(earlier)
    sequence.PASSES.insert(sequence.PASSES.index(later) + 1, earlier)
    with pytest.raises(ValueError, match=f"needs the .* that {earlier.__name__} gives"):
        job.quantize()


def test_a_new_rewrite_is_recorded_and_leaves_stored_plans_alone(job, monkeypatch):
    def halve_and_double(model):
        editor = Editor(model)
        half = editor.add("Mul", "halve", ["x", editor.constant("half", np.float32(0.5))])
        editor.set_input("conv0", 0, editor.add("Add", "double", [half, half]))
        return editor.finish()

    stored = job.quantize("stored", effort="fast")
    monkeypatch.setitem(REWRITES, "detour", (of_model(halve_and_double), lambda wanted: True))
    new = job.quantize("new", effort="fast")
    assert new.plan.rewrites == [*stored.plan.rewrites, "detour"] and "halve" in new.plan.nodes
    for result in (stored, new):
        assert job.quantize("again", plan=result.folder / "plan.json").model.read_bytes() == result.model.read_bytes()


def test_rendering_leaves_the_plan_as_it_is(tmp_path):
    job = Job(small_cnn(), tmp_path)
    plan = job.quantize(effort="fast", float="fp16").plan
    plan.move_to_fp32({"conv2": ("user", "")})
    before = plan.model_dump_json()
    render(prepare(job.net.model(), opset=19).model, plan, Fitted())
    assert plan.model_dump_json() == before
