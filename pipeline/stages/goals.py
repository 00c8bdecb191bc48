"""From the options to what a plan is made for. Only here does it matter which of them the user gave."""

from pipeline.core.errors import InputError
from pipeline.core.plan import Plan, QuantizedType
from pipeline.core.recipe import Recipe
from pipeline.core.speed_records import Goal
from pipeline.core.target import load_target
from pipeline.speed.estimator import EXAMPLE_FP8_GPU, EXAMPLE_GPU
from pipeline.speed.generations import GENERATIONS, has_fp8
from pipeline.speed.gpu import load_gpu


def goal_for(recipe: Recipe) -> Goal:
    """Returns the goal of a new plan."""
    target = load_target(recipe.target)
    if recipe.gpu and target.runtime != "tensorrt":
        raise InputError(f"--gpu plans for TensorRT on a GPU, not for target {target.name}. Drop one of the two.")
    if recipe.gpu is None:
        return Goal(gpu=load_gpu(EXAMPLE_GPU) if target.runtime == "tensorrt" else None, float_type=recipe.float_type)
    goal = goal_to_estimate(recipe, None).model_copy(update={"float_type": recipe.float_type})
    if recipe.precision == "fp8" and goal.gpu and not has_fp8(goal):
        where = f"{goal.gpu.title} with {GENERATIONS[goal.trt_version].title}"
        raise InputError(f"There is no FP8 on {where}. Drop --precision, or change --gpu and --trt-version.")
    return goal


def goal_to_estimate(recipe: Recipe, plan: Plan | None) -> Goal:
    """Returns where a finished model's time is estimated: as the options say, and otherwise as it was planned."""
    if plan and plan.goal.for_time and recipe.gpu is None:
        given = {"trt_version": recipe.trt_version, "batch": recipe.batch}
        return plan.goal.model_copy(update={name: value for name, value in given.items() if value})
    gpu = load_gpu(recipe.gpu or (EXAMPLE_FP8_GPU if plan and "fp8" in plan.precisions else EXAMPLE_GPU))
    return Goal(gpu=gpu, for_time=bool(recipe.gpu), trt_version=recipe.trt_version or "10", batch=recipe.batch)


def precisions_for(recipe: Recipe, goal: Goal) -> list[QuantizedType]:
    """Returns the types to weigh."""
    if "precision" in recipe.given_options or recipe.target != "tensorrt" or not has_fp8(goal):
        return [recipe.precision]
    return ["int8"] if any(each.precision == "int8" for each in recipe.overrides) else ["int8", "fp8"]
