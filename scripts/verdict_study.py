"""Counts how often the gate passes models whose true loss is known, over seeded draws of validation data.

    python scripts/verdict_study.py classifier
    python scripts/verdict_study.py detector --work study/
    python scripts/verdict_study.py models float.onnx int8.onnx ... --val DATA --work study/

Each model runs once on a large pool of samples, and the records of its samples are drawn from. Every draw goes through
all the accuracy checks at their default limits, with its labels and without.
"""

import argparse
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.core.files import hash_values
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import GateLimits, TaskHints
from pipeline.core.recipe_file import make_recipe
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Arrays, Batch, Sample, Source
from pipeline.data.array_cache import CachedRunner
from pipeline.data.sources import open_source
from pipeline.demo.dataset import write_demo
from pipeline.qdq.write.fp16_rounding import with_fp16_rounding
from pipeline.tasks.classify import Classify
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.task import Task
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.measure import bootstrap
from pipeline.verify.measure.compare import tally_batch
from pipeline.verify.measure.conclude import conclude
from pipeline.verify.measure.tally import Tally
from trt_pipeline import quantize

TRUTHS = (0.98, 0.997)
FEATURES, CLASSES, TRUTH_SAMPLES = 32, 10, 400_000
# The factor on the calibrated logits, and the noise in the labels.
CLASSIFIERS = {
    "Calibrated": (1.0, 1.0),
    "Underconfident": (0.25, 1.0),
    "Overconfident": (4.0, 1.0),
    "Always right": (1.0, 0.0),
}
BISECTIONS = 9
HEADER = (
    "| Model | Truly kept | Samples | Passes with labels | Without labels | By the labels alone "
    "| Interval holds the truth, with labels | Without |\n|---|---:|---:|---:|---:|---:|---:|---:|"
)


@dataclass(frozen=True)
class Pool:
    """One candidate's record of each sample, and the share of the metric that it truly keeps."""

    title: str
    task: Task
    tallies: list[Tally]
    truth: float


@dataclass(frozen=True)
class Function:
    """A runner made of a function."""

    infer: Callable[[Arrays], Arrays]
    label: str = "generated"


def record(reference: Runner, candidates: Mapping[str, Runner], source: Source, task: Task) -> dict[str, list[Tally]]:
    """Returns each candidate's tally of every batch, without the report's examples."""
    found: dict[str, list[Tally]] = {name: [] for name in candidates}
    for tallies in in_order(partial(tally_batch, reference, candidates, task), source):
        for name, tally in tallies.items():
            found[name].append(replace(tally, worst=[]))
    return found


def labelled_retention(task: Task, tallies: list[Tally]) -> float:
    """Returns the share of the metric kept on all the samples, by their labels alone."""
    records = [each for tally in tallies for each in tally.records]
    reference, candidate = zip(*(each.grades for each in records), strict=True)
    scoring = task.score(reference, candidate, [each.agreement for each in records])
    assert scoring is not None, "The data needs labels that suit the model."
    before, after = scoring.metrics.at(np.ones(len(records)))[:, 0]
    return float(after / before)


def noise_for(truth: float, kept: Callable[[float], float], low: float, high: float) -> float:
    """Returns the size of noise, between `low` and `high`, at which `kept` is nearest to the truth."""
    tried = {}
    for _ in range(BISECTIONS):
        middle = (low * high) ** 0.5
        tried[middle] = kept(middle)
        low, high = (middle, high) if tried[middle] > truth else (low, middle)
    return min(tried, key=lambda size: abs(tried[size] - truth))


def classifier(title: str, truth: float, samples: int) -> Pool:
    """Returns a linear classifier whose inputs are rounded. Its truth is from 400,000 samples."""
    scale, label_noise = CLASSIFIERS[title]
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(FEATURES, CLASSES)), random.normal(size=(TRUTH_SAMPLES, FEATURES))
    labels = (inputs @ weights + label_noise * random.gumbel(size=(TRUTH_SAMPLES, CLASSES))).argmax(axis=1)
    accuracy = np.mean((inputs @ weights).argmax(axis=1) == labels)

    def rounded(values: np.ndarray, step: float) -> np.ndarray:
        return np.rint(values / step) * step

    def kept(step: float) -> float:
        return float(np.mean((rounded(inputs, step) @ weights).argmax(axis=1) == labels) / accuracy)

    step = noise_for(truth, kept, 0.003, 1)
    task = Classify(output="y", width=CLASSES, scale="logits")
    reference = Function(lambda feed: {"y": scale * feed["x"] @ weights})
    candidates = {"": Function(lambda feed: {"y": scale * rounded(feed["x"], step) @ weights})}
    tallies = []
    for index in range(samples):
        batch = Batch({"x": inputs[index : index + 1]}, (Sample(str(index), class_index=int(labels[index])),))
        tallies.append(replace(tally_batch(reference, candidates, task, batch)[""], worst=[]))
    return Pool(title, task, tallies, kept(step))


def opened(float_path: Path, data: Path, preprocess: str | None = None) -> tuple[Runner, Source, Task]:
    model, recipe = load_model(float_path), make_recipe(preprocess=preprocess)
    reference, source = OnnxRunner(model), open_source(data, model, recipe, "val")
    return reference, source, task_for(model, reference, source, recipe.view(TaskHints))


def simulation(path: Path) -> Runner:
    return OnnxRunner(with_fp16_rounding(load_model(path)))


def detectors(work: Path, samples: int) -> list[Pool]:
    """Returns the demo's detector with the error of its INT8 model, scaled until the pool's mAP gives each truth."""
    float_path, data = write_demo(work / "demo", val=samples)
    quantize(float_path, calib=data, out=work / "int8", effort="fast")
    runner, source, task = opened(float_path, data)
    reference, int8 = CachedRunner(runner), CachedRunner(simulation(work / "int8" / "model.int8.onnx"))

    def tallies(factor: float) -> list[Tally]:
        def infer(feed: Arrays) -> Arrays:
            given = int8.infer(feed)
            return {name: exact + factor * (given[name] - exact) for name, exact in reference.infer(feed).items()}

        return record(reference, {"": Function(infer)}, source, task)[""]

    pools = []
    for truth in TRUTHS:
        found = tallies(noise_for(truth, lambda factor: labelled_retention(task, tallies(factor)), 0.25, 8))
        pools.append(Pool("The demo's detector", task, found, labelled_retention(task, found)))
    return pools


def models(float_path: Path, paths: list[Path], data: Path, preprocess: str | None) -> list[Pool]:
    """Returns real candidates. Their truth is what the labels show on all the data."""
    reference, source, task = opened(float_path, data, preprocess)
    found = record(reference, {str(path): simulation(path) for path in paths}, source, task)
    return [Pool(name, task, tallies, labelled_retention(task, tallies)) for name, tallies in found.items()]


def stored(work: Path, key: list[object], make: Callable[[], list[Pool]]) -> list[Pool]:
    """Returns the pools that an earlier run left in the work folder, or makes them."""
    path = work / f"{hash_values(list(map(str, key)))[:16]}.pickle"
    if not path.is_file():
        work.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    pools: list[Pool] = pickle.loads(path.read_bytes())
    return pools


def outcomes(pool: Pool, size: int, seed: int) -> list[bool]:
    """Returns one draw's entry for each column. A draw is a subset, or a resample if it is as large as the pool."""
    random, limits = np.random.default_rng([size, seed]), make_recipe().view(GateLimits)
    tally = Tally()
    for index in random.choice(len(pool.tallies), size, replace=size >= len(pool.tallies)):
        tally.extend(pool.tallies[index])
    bare = replace(tally, records=[each._replace(grades=(None, None)) for each in tally.records])
    evaluations = [conclude(each, pool.task, ("", ""), None, each is tally) for each in (tally, bare)]
    passes, holds = [], []
    for evaluation in evaluations:
        passes.append(all(check.status != "fail" for check in accuracy_checks(evaluation, limits)))
        interval = evaluation.metric.kept.retention_interval
        holds.append(interval is not None and interval.low <= pool.truth <= interval.high)
    return [*passes, evaluations[0].metric.retention >= limits.min_retention, *holds]


def rows(pool: Pool, sizes: list[int], draws: int) -> Iterator[str]:
    for size in sizes:
        counts = np.sum([outcomes(pool, size, seed) for seed in range(draws)], axis=0)
        yield f"| {pool.title} | {pool.truth:.2%} | {size:,} | {' | '.join(map(str, counts))} |"


def pools_for(options: argparse.Namespace) -> Iterator[Pool]:
    if options.subject == "classifier":
        for title in CLASSIFIERS:
            for truth in TRUTHS:
                yield classifier(title, truth, options.pool or 20_000)
    elif options.subject == "detector":
        samples = options.pool or 4_000
        yield from stored(options.work, ["detector", samples], partial(detectors, options.work, samples))
    else:
        float_path, *paths = options.models
        contents = [load_model(path).digest for path in options.models]
        make = partial(models, float_path, paths, options.val, options.preprocess)
        yield from stored(options.work, [*contents, options.val, options.preprocess], make)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=["classifier", "detector", "models"])
    parser.add_argument("models", nargs="*", type=Path, help="for `models`: the float model, then its candidates")
    parser.add_argument("--val", type=Path, help="for `models`: labelled data")
    parser.add_argument("--preprocess", help="for `models`: as `verify` takes it")
    parser.add_argument("--work", type=Path, default=Path("study"), help="folder for the records, which are reused")
    parser.add_argument("--pool", type=int, help="generated samples to draw from [20,000, or 4,000 images]")
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 300, 1000])
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--resamples", type=int, default=200, help="for each interval; the gate takes 1,000")
    options = parser.parse_args()
    if options.subject == "models" and (len(options.models) < 2 or options.val is None):
        parser.error("`models` needs a float model, at least one candidate and --val")
    bootstrap.RESAMPLES = options.resamples
    print(f"Counts are of {options.draws} draws.\n\n{HEADER}")
    for pool in pools_for(options):
        for row in rows(pool, options.sizes, options.draws):
            print(row, flush=True)


if __name__ == "__main__":
    main()
