import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.tasks.classify import Classify
from tests.scenes import Made, compare, judge_for, numbered, shell

CLASSES = 10


def classifier(noise=0.0, scale=1.0, probabilities=False):
    def make(number):
        clean, error = np.random.default_rng(number).standard_normal((2, 1, CLASSES))
        logits = (scale * (4 * clean + noise * error)).astype(np.float32)
        return {"y": np.exp(logits) / np.exp(logits).sum() if probabilities else logits}

    return make


def ranked(number):
    """The label is the float model's first, third or seventh answer in turn."""
    return {"class_index": int(np.argsort(-classifier()(number)["y"][0])[(0, 0, 2, 6)[number % 4]])}


def run(first, second, source, **options):
    return compare(first, second, source, {}, "Add", **options)


@pytest.mark.parametrize("probabilities", [False, True])
def test_top_1_and_top_5(probabilities):
    make = classifier(probabilities=probabilities)
    found = run(make, classifier(scale=-1, probabilities=probabilities), numbered(20, ranked))
    figures = {each.name: (each.reference, each.candidate) for each in (found.metric, *found.secondary)}
    assert (figures["top-1"], figures["top-5"], figures["same answer as float"]) == ((50, 0), (75, 25), (100, 0))
    assert sum(each.support for each in found.classes) == 20


def test_logits_and_probabilities_give_one_estimate():
    first, second = (run(classifier(0, 1, each), classifier(0.3, 1, each), numbered(30)) for each in (False, True))
    assert first.retention == pytest.approx(second.retention, abs=1e-5)
    assert first.retention < 1


def test_a_constant_answer_is_right_for_one_class_only():
    source = numbered(20, lambda number: {"class_index": number % CLASSES})
    found = run(lambda number: {"y": np.eye(CLASSES)[[number % CLASSES]]}, classifier(scale=0), source)
    assert (found.metric.reference, found.metric.candidate) == (100, 10)


def test_the_estimate_from_few_samples_is_near_the_expected_accuracy():
    task = Classify(output="y", width=CLASSES, scale="logits")
    clean, error = np.random.default_rng(0).standard_normal((2, 40_000, CLASSES))
    first, second = (task.predict({"y": logits}, {}) for logits in (4 * clean, 4 * clean + 0.3 * error))
    whole = task.agree(first, second)
    true_loss = 1 - whole.kept.sum() / whole.best.sum()
    groups = [task.agree(first[start : start + 16], second[start : start + 16]) for start in range(0, 3200, 16)]
    losses = [1 - task.estimate([group]).metrics.at(np.ones(1))[1, 0] / 100 for group in groups]
    assert 1 - whole.same.mean() > 4 * true_loss  # plain agreement would overstate it
    assert np.median(losses) == pytest.approx(true_loss, rel=0.4)
    assert min(losses) > 0


def test_squeezed_logits_fail_without_labels():
    judge = judge_for(shell(["y"], op="Add"), Made(classifier()), numbered(16))
    assert judge.score(Made(classifier())).retention == 1
    assert judge.score(Made(classifier(noise=0.1))).retention > 0.99
    assert judge.score(Made(classifier(scale=0.5))).retention < 0.97


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_float_model_near_chance_is_compared_by_its_logits(probabilities):
    def kept(noise):
        return run(classifier(0, 0.001, probabilities), classifier(noise, 0.001, probabilities), numbered(8)).retention

    assert kept(9) == 0
    assert kept(0.1) > 0.999


def test_one_logit_decides_between_two_classes():
    source = numbered(8, lambda number: {"class_index": number % 2})
    found = run(lambda number: {"y": np.float32([[number % 2 - 0.5]])}, lambda _: {"y": np.float32([[1]])}, source)
    assert (found.metric.reference, found.metric.candidate) == (100, 50)


def test_a_label_beyond_the_models_classes_is_refused():
    with pytest.raises(InputError, match="s0 has class 10, but the model has 10"):
        run(classifier(), classifier(), numbered(2, lambda number: {"class_index": CLASSES}))


@pytest.mark.parametrize(("turned", "is_lost"), [(2, False), (3, True)])
def test_between_two_classes_a_rare_changed_answer_is_no_lost_sample(turned, is_lost):
    def logits(turned):
        return lambda number: {"y": np.float32([[2, -2]]) * (-1) ** number * (-0.5 if number < turned else 1)}

    found = compare(logits(0), logits(turned), numbered(400), {}, "Add")
    assert any(case.sqnr < case.limit for case in found.worst_cases) == is_lost
