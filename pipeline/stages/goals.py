"""From the options and this machine to what a plan is made for. Only here does it matter which options were given."""

from pipeline.build.backend_choice import RTX_FLOAT_ONLY, rtx_covers
from pipeline.core.errors import InputError
from pipeline.core.plan import QUANTIZED, Plan, Precision
from pipeline.core.recipe import Recipe, TrtVersion
from pipeline.core.speed_records import Goal, GpuSpec, trt_title
from pipeline.core.target import load_target
from pipeline.execution import machine
from pipeline.execution.runtime import installed_version
from pipeline.speed.fusion import GENERATIONS, has_fp8
from pipeline.speed.gpu import REFERENCE_FP8_GPU, REFERENCE_GPU, gpu_spec_for, load_gpu

FIRST_AFTER_8_6 = (10, 0)  # the compute capability of Blackwell, which came after TensorRT 8.6


def goal_for(recipe: Recipe) -> Goal:
    """Returns the goal of a new plan."""
    target = load_target(recipe.target)
    if target.runtime != "tensorrt":
        gpu_only = {"--gpu": recipe.gpu, "--tune": recipe.tune, "--precision fp16": recipe.precision == "fp16"}
        for flag, is_given in gpu_only.items():
            if is_given:
                raise InputError(f"{flag} is for TensorRT on a GPU, not for target {target.name}. Drop one of the two.")
        return Goal(float_type=recipe.float_type or "fp32")
    if (recipe.precision, recipe.float_type) == ("fp16", "fp32"):
        raise InputError("--precision fp16 runs the layers in FP16, and --float fp32 in FP32. Drop one of the two.")
    goal = _goal(recipe, needs_fp8=recipe.precision == "fp8")
    goal.float_type = recipe.float_type or "fp16"
    if problem := _why_impossible(goal, recipe.precision, bool(recipe.gpu)):
        raise InputError(f"{problem}. Change --gpu, --trt-version or --precision.")
    return goal


def goal_to_estimate(recipe: Recipe, plan: Plan | None) -> Goal:
    """Returns where a finished model's time is estimated: as the options say, and otherwise as it was planned."""
    if len(recipe.gpu) > 1:
        raise InputError("A finished model is judged for one GPU. Give --gpu once.")
    if plan is None:
        return _goal(recipe, needs_fp8=False)
    precision = next((kind for kind in QUANTIZED if kind in plan.precisions), None)
    if plan.goal.gpu is None:
        goal = _goal(recipe, needs_fp8=precision == "fp8")
    else:
        goal = plan.goal.model_copy()
        if recipe.gpu or (goal.assumed and precision == "fp8" and not plan.goal.gpu.fp8_tflops):
            goal.gpu, goal.assumed = _gpu(recipe, needs_fp8=precision == "fp8")
        goal.trt_version, goal.batch = recipe.trt_version or goal.trt_version, recipe.batch or goal.batch
    if (recipe.gpu or recipe.trt_version) and (problem := _why_impossible(goal, precision, not goal.assumed)):
        raise InputError(f"{problem}. Change --gpu or --trt-version, or quantize the float model for them.")
    return goal


def precisions_for(recipe: Recipe, goal: Goal) -> list[Precision]:
    """Returns the precisions among which the fastest that passes is shipped. "fp16" is the model left in float."""
    if recipe.precision not in (None, "auto"):
        return [recipe.precision]
    if goal.gpu is None:
        return ["int8"]
    if _is_float_only(goal):
        return ["fp16"]
    if recipe.precision is None and goal.assumed:
        # On 11 and RTX, INT8 is often slower than FP16 on any GPU.
        return ["int8"] if GENERATIONS[goal.trt_version].fuses_activations else ["int8", "fp16"]
    asks_for_int8 = recipe.target != "tensorrt" or any(each.precision == "int8" for each in recipe.overrides)
    return ["int8", "fp8", "fp16"] if has_fp8(goal) and not asks_for_int8 else ["int8", "fp16"]


def _goal(recipe: Recipe, needs_fp8: bool) -> Goal:
    gpu, assumed = _gpu(recipe, needs_fp8)
    version: TrtVersion = recipe.trt_version or installed_version() or "10"
    return Goal(gpu=gpu, assumed=assumed, trt_version=version, batch=recipe.batch)


def _gpu(recipe: Recipe, needs_fp8: bool) -> tuple[GpuSpec, bool]:
    """Returns the GPU that is named, present or assumed, and whether it is assumed."""
    if recipe.gpu:
        return load_gpu(recipe.gpu[0]), False
    present = machine.find_gpu()
    if isinstance(present, machine.Gpu):
        spec, is_exact = gpu_spec_for(present)
        if spec.fp8_tflops or not needs_fp8:
            return spec, not is_exact
    return load_gpu(REFERENCE_FP8_GPU if needs_fp8 else REFERENCE_GPU), True


def _is_float_only(goal: Goal) -> bool:
    return goal.gpu is not None and goal.trt_version == "rtx" and goal.gpu.capability == RTX_FLOAT_ONLY


def _why_impossible(goal: Goal, precision: str | None, is_named: bool) -> str | None:
    assert goal.gpu is not None
    gpu, runtime = goal.gpu, trt_title(goal.trt_version)
    if precision == "fp8" and not has_fp8(goal):
        return f"There is no FP8 on {gpu.title} with {runtime}"
    if not is_named:  # this machine may be another than the one that will serve
        return None
    if _is_float_only(goal):
        return f"{runtime} runs no Conv in INT8 on {gpu.title}" if precision == "int8" else None
    is_too_new = goal.trt_version == "8.6" and gpu.capability >= FIRST_AFTER_8_6
    # TensorRT-RTX may run on a GPU that it does not list. If that GPU is here, the engine will show it.
    is_unlisted = goal.trt_version == "rtx" and not rtx_covers(gpu.capability)
    if is_too_new or (is_unlisted and not _is_present(gpu)):
        return f"{runtime} does not run on {gpu.title}"
    return None


def _is_present(gpu: GpuSpec) -> bool:
    present = machine.find_gpu()
    return isinstance(present, machine.Gpu) and present.capability == gpu.capability
