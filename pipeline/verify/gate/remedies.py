"""The next step after a verdict, from how the release was made."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.core.output_folder import LAST_GOOD, MODEL
from pipeline.core.plan import Plan, Search
from pipeline.core.recipe import flag_of
from pipeline.core.wording import listed
from pipeline.speed.gpu import built_in_name
from pipeline.verify.findings import Check, NextStep
from pipeline.verify.gate.coverage_checks import covering_shapes
from pipeline.verify.gate.invocation import GPU_FILE, NEUTRAL_VALUES, OTHER_DATA, Invocation, shell_step
from pipeline.verify.report.schema import DIVERGENCE_CHECKS, Report

ACCURACY_CHECKS = (*DIVERGENCE_CHECKS, "search")
MAY_NOT = "This may not be enough."
GATED_FORMATS = {"deepstream": "deepstream", "triton": "triton-served"}  # the export that --serve has gated
SEARCH_MARGIN = 0.7  # by judgement: the search aims this far inside what would just pass
# Options that keep the default passes from doing their work.
HINDERING = (
    "effort",
    "without",
    "method",
    "percentile",
    "calibrator",
    "thresholds",
    "plan",
    "granularity",
    "weight_method",
)


def next_step(report: Report, own_plan: Plan | None, call: Invocation) -> NextStep | None:
    """Returns the remedy for the first failure, or None where its check's own remedy says all that is known."""
    if report.passed:
        return None
    if own_plan and (call.candidate_path or call.options.get("plan")):
        call = replace(call, plan_options=_options_of(own_plan))
    first = report.failures[0]
    failed = {check.name: check for check in report.failures}
    mended = [first.name]
    if report.diagnosis and report.diagnosis.cause == "engine":
        step, mended = _for_engine(call), list(failed.keys() & {"engine", *DIVERGENCE_CHECKS})
    elif "reference" in failed:
        step = NextStep(checks=[], text=f"No option of quantization helps. {failed['reference'].remedy}")
        mended = [name for name in failed if name in ("reference", *ACCURACY_CHECKS)]
    elif first.name in ACCURACY_CHECKS and first.value is not None:
        step = _for_own_model(report, own_plan, call) if own_plan else _for_other_model(report, call)
        mended = [name for name in failed if name in ACCURACY_CHECKS]
    else:
        step = _for_condition(report, first, call)
    if step:
        step.checks = sorted(mended, key=list(failed).index)
    return step


def follow_up(report: Report, call: Invocation) -> NextStep | None:
    """Returns the step from a release that passed towards one that serves."""
    quantization, is_run = report.quantization, call.candidate_path is None
    if not report.passed or (quantization and quantization.goal.gpu is None and not report.estimates):
        return None
    if is_run and report.slower_than_fp16 and call.options.get("fp32"):
        text = "The layers of --fp32 cost time. Let the search choose them, and ship the fastest precision that passes."
        return call.as_run(text, precision="auto", fp32=None, float=None, plan=None)
    if is_run and report.slower_than_fp16 and call.options.get("precision") != "auto":
        return call.as_run("Ship the fastest precision that passes.", precision="auto", float=None, plan=None)
    if report.evidence == "executed" and report.engine:
        was_gated = any(check.name == "server" for check in report.checks)
        kind = GATED_FORMATS[call.options["serve"]] if was_gated else "triton"
        return shell_step("Prepare it for a server.", "export", Path(call.options["out"]), "--format", kind)
    if call.candidate_path and not report.engine:
        return call.as_build("Build its engine where it will serve.", call.candidate_path, backend=None)
    text = "On the machine that will serve it, build the engine and test it on the GPU."
    if is_run and quantization and quantization.goal.assumed:
        text = (
            "Run this on the machine that will serve it, to plan for its GPU and test the engine. Or give --gpu here."
        )
    return call.again(text, require="executed", backend=None)


def _options_of(plan: Plan) -> dict[str, Any]:
    """Returns the options that a stored plan was made with, as far as it shows them."""
    options: dict[str, Any] = {} if plan.target.name == "tensorrt" else {"target": plan.target.name}
    goal = plan.goal
    if goal.gpu and not goal.assumed:
        options |= {"gpu": built_in_name(goal.gpu) or GPU_FILE, "trt_version": goal.trt_version, "batch": goal.batch}
    elif plan.quantized_precision == "fp8":
        options["precision"] = "fp8"
    if plan.float_type != ("fp16" if goal.gpu else "fp32"):
        options["float"] = plan.float_type
    return options


def _for_engine(call: Invocation) -> NextStep | None:
    if call.candidate_path is None and call.options.get("timing_cache"):
        text = f"The engine is at fault, not the quantization. Build it without the timing cache. {MAY_NOT}"
        return call.as_run(text, timing_cache=None)
    return None


def _for_other_model(report: Report, call: Invocation) -> NextStep | None:
    """The candidate is another tool's, so --fp32 and the like cannot change it."""
    cause = report.diagnosis.cause if report.diagnosis else None
    if cause in (None, "interface", "swapped outputs", "changed graph", "output"):
        return None
    model = _candidate_model(report, call)
    if cause == "mixed ranges" and model:
        text = f"Remove the Q/DQ from that Concat and the decoding before it, then verify the repaired copy. {MAY_NOT}"
        return shell_step(text, "lint", model, "--fix")
    text = f"Change that in the tool that made the candidate, or quantize the float model here. {MAY_NOT}"
    return call.as_run(text, out=f"{call.options['out']}-requantized")


def _for_own_model(report: Report, plan: Plan, call: Invocation) -> NextStep:
    options, search = {**call.plan_options, **call.options}, plan.search
    cause = report.diagnosis.cause if report.diagnosis else None
    warnings = {check.name for check in report.warnings}
    if report.evaluation.faults and cause != "non-finite":
        text = "No option of quantization helps. Check the data, --preprocess and any --metric."
        return NextStep(checks=[], text=text)
    if not plan.int8_share or cause == "non-finite":
        if plan.float_type != "fp16":
            return NextStep(checks=[], text="No option helps: the fault is not from quantization. Please report it.")
        precision = None if options.get("precision") == "fp16" else options.get("precision")
        text = f"FP16 loses too much here, so use FP32 in its place. {MAY_NOT}"
        return call.as_run(text, float="fp32", precision=precision, plan=None)
    hindering = [name for name in HINDERING if options.get(name) not in (None, [], NEUTRAL_VALUES.get(name))]
    clips_by_choice = any(name in hindering for name in ("method", "percentile", "calibrator", "thresholds"))
    if "data-range" in warnings or (cause == "clipping" and "data-clipping" in warnings and not clips_by_choice):
        text = f"The calibration data does not cover the validation data. Give other samples like it as {OTHER_DATA}."
        return call.as_run(f"{text} {MAY_NOT}", calib=OTHER_DATA, **dict.fromkeys(hindering))
    if hindering or (search is None and call.candidate_path):
        text = "Let the default passes choose thresholds, fit the weights and search for fallback layers"
        if hindering:
            text += f", without {', '.join(map(flag_of, hindering))}"
        return call.as_run(f"{text}. {MAY_NOT}", **dict.fromkeys(hindering))
    if search and not search.met and options.get("min_int8"):
        return call.as_run(f"--min-int8 keeps the search from moving more layers to float. {MAY_NOT}", min_int8=None)
    if search and not search.met:
        return _out_of_reach(report, call)
    layers = _layers_at_fault(report, plan)
    if layers:
        return call.as_run(f"Keep {listed(layers)} in float. {MAY_NOT}", fp32=[*options.get("fp32", ()), *layers])
    if options.get("search_retention", 1) < report.recipe["min_retention"]:
        return call.as_run(f"--search-retention lets the search stop too early. {MAY_NOT}", search_retention=None)
    if search and search.reached < 1:
        stricter = _stricter_budget(report, search)
        text = f"The calibration data showed less loss than the validation data, so ask the search for {stricter:g}."
        return call.as_run(f"{text} {MAY_NOT}", search_retention=stricter)
    return _out_of_reach(report, call)


def _layers_at_fault(report: Report, plan: Plan) -> list[str]:
    """Returns the layer that the diagnosis blames, if it is one layer and still quantized."""
    diagnosis = report.diagnosis
    if diagnosis is None or diagnosis.cause not in ("layer", "clipping", "coarse scale"):
        return []
    return [name for name in diagnosis.layers if name in plan.nodes and plan.nodes[name].quantized]


def _stricter_budget(report: Report, search: Search) -> float:
    """Returns a budget that cuts the loss on the calibration data by as much as the validation loss must fall."""
    metric, recipe = report.evaluation.metric, report.recipe
    allowed = 1 - recipe["min_retention"] if recipe["max_drop"] is None else recipe["max_drop"] / abs(metric.reference)
    is_short = any(check.name == "metric" for check in report.failures) and metric.kept.retention < 1 - allowed
    factor = allowed / (1 - metric.kept.retention) if is_short else 0.5
    return round(1 - float(f"{(1 - search.reached) * factor * SEARCH_MARGIN:.2g}"), 12)


def _out_of_reach(report: Report, call: Invocation) -> NextStep:
    text = (
        "No option is likely to meet these limits with INT8. Lower them, fine-tune the PyTorch module with "
        "trt_pipeline.eager.finetune, or ship FP16."
    )
    if report.quantization is None or report.quantization.target != "tensorrt":
        return NextStep(checks=[], text=text)
    return call.as_run(f"{text} {MAY_NOT}", precision="fp16", float=None, min_int8=None, plan=None)


def _for_condition(report: Report, check: Check, call: Invocation) -> NextStep | None:
    """Returns the step for a failure that is not about accuracy."""
    model = _candidate_model(report, call)
    if check.name == "profile":
        return _for_profile(report, call, model)
    if check.name in ("int8-share", "speedup", "worst-class"):
        return _for_limit(report, check, call)
    if check.name in ("audit", "lint") and model:
        text = "Lint lists what in the graph TensorRT refuses or runs in another precision, each with its remedy."
        target = call.options.get("target")
        return shell_step(text, "lint", model, *(["--target", target] if target else []))
    if check.name == "evidence":
        return _for_evidence(report, call, model)
    if check.name == "baseline" and check.value is not None:
        out, baseline = Path(call.options["out"]), Path(call.options["baseline"])
        if baseline.resolve() == out.resolve():
            baseline = out / LAST_GOOD
        return shell_step("See what changed. Undo it, or allow the loss with --max-regression.", "diff", baseline, out)
    return None


def _candidate_model(report: Report, call: Invocation) -> Path | None:
    """Returns the ONNX file that was verified, or that the engine was built from, if a command can name it."""
    if call.candidate_path is None:
        return Path(call.options["out"], MODEL)
    model = call.candidate_path.with_name(report.candidate.name)
    return model if report.candidate.content and model.is_file() and not call.needs_python else None


def _certain(step: NextStep) -> NextStep:
    step.certain = True
    return step


def _for_profile(report: Report, call: Invocation, model: Path | None) -> NextStep | None:
    text, shapes = "Build the engine for the shapes of the validation data too.", covering_shapes(report)
    if call.candidate_path is None:
        return _certain(call.again(text, **shapes))
    if model is None:
        return None
    return _certain(call.as_build(f"{text} Then verify it again.", model, out=model.parent, **shapes))


def _for_limit(report: Report, check: Check, call: Invocation) -> NextStep:
    """Returns the step for --min-int8, --min-speedup or --max-class-drop, which may be unmet or not measurable."""
    option = {"int8-share": "min_int8", "speedup": "min_speedup", "worst-class": "max_class_drop"}[check.name]
    if check.value is None:
        return _certain(call.again(f"{check.remedy} Or go without {flag_of(option)}.", **{option: None}))
    if check.name == "speedup" and report.engine_checks and not call.options.get("tune"):
        return call.as_run(f"Plan for this GPU, and time the best plans on it. {MAY_NOT}", tune=True, plan=None)
    reached = math.floor(100 * check.value) / 100
    text = f"{check.remedy} Or accept it with {flag_of(option)} {reached:g}."
    if check.name == "speedup":  # the next timing may be lower still
        return call.again(f"{text} {MAY_NOT}", min_speedup=reached or None)
    return _certain(call.again(text, min_int8=reached))


def _for_evidence(report: Report, call: Invocation, model: Path | None) -> NextStep:
    if call.candidate_path and model and report.evidence == "simulated":
        text = "Build its engine beside it. Then verify it again with the same --out, which finds the engine."
        return call.as_build(text, model, out=model.parent, backend=None)
    return shell_step("Find out what this machine lacks for that evidence, and what to install.", "doctor")
