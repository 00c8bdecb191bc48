"""Builds a model with TensorRT-RTX, with each exact rewrite and without, and estimates the time of each real plan.

    python scripts/benchmark_rewrites.py model.onnx --work rewrites/ --gpu rtx4090 --batch 8 -- --calib images/

What follows `--` goes to `quantize`. No GPU is needed: kernels and bytes are counted in the builder's layer list, and
the time is the roofline's estimate for those kernels.
"""

import argparse
import contextlib
import sys
from pathlib import Path

from benchmarking.stem import with_space_to_depth

import pipeline
from pipeline.cli import execute
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.output_folder import FLOAT_MODEL, MODEL, PLAN
from pipeline.core.plan import load_plan, save_plan
from pipeline.speed.gpu import load_gpu
from pipeline.speed.roofline import estimate_layers


def quantize(model: Path, out: Path, options: list[str]) -> None:
    """Runs the command, with its summary kept out of the table."""
    with contextlib.redirect_stdout(sys.stderr):
        status = execute(["quantize", str(model), "--out", str(out), *options])
    if status:
        sys.exit(status)


def cell(folder: Path, gpu_name: str, batch: int) -> str:
    """Builds the folder's model for one shape, and returns its kernels, MB and estimated ms."""
    gpu, seen = load_gpu(gpu_name), load_plan(folder / PLAN).input_shapes
    shapes = ",".join(f"{name}:{'x'.join(map(str, [batch, *usual[1:]]))}" for name, (_, usual, _) in seen.items())
    built = pipeline.build_engine(
        folder / MODEL,
        out=folder,
        backend="tensorrt-rtx",
        compute_capability=gpu.compute_capability,
        min_shapes=shapes,
        opt_shapes=shapes,
        max_shapes=shapes,
    )
    estimate = estimate_layers(built.result.layers, gpu) if built.result.layers else None
    if estimate is None:
        return "unknown"
    return f"{estimate.kernels}, {estimate.activation_bytes / 1e6:.1f}, {estimate.ms:.3f}"


def without_attention(planned: Path, out: Path) -> bool:
    """Renders the plan again with attention as the model has it. Returns whether that is another graph."""
    plan = load_plan(planned / PLAN)
    if not plan.rearranged_attention:
        return False
    plan.rearranged_attention = []
    edited = planned / "plain-attention.json"
    save_plan(plan, edited)
    quantize(planned / FLOAT_MODEL, out, ["--plan", str(edited)])
    return True


def main(arguments: list[str]) -> None:
    """Prints a row for each precision."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gpu", default="rtx4090")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", nargs="+", default=["int8", "fp8", "fp16"])
    end = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(arguments[:end])
    args.work.mkdir(parents=True, exist_ok=True)
    planned, plain, stem = (args.work / name for name in ("planned", "plain", "stem"))
    if stem_model := with_space_to_depth(load_model(args.model)):
        save_model(stem_model, args.work / "stem.onnx")
    print("Each cell: kernels, MB of activations moved, estimated ms.\n")
    print("| Model | Precision | Batch | Without either | Attention rearranged | And a space-to-depth stem |")
    print("|---|---|---:|---|---|---|")
    for precision in args.precision:
        options = ["--gpu", args.gpu, "--trt-version", "rtx", "--batch", str(args.batch), "--precision", precision]
        options += ["--effort", "fast", "--without", "search", *arguments[end + 1 :]]
        quantize(args.model, planned, options)
        cells = [cell(planned, args.gpu, args.batch), "", ""]
        if without_attention(planned, plain):
            cells[:2] = cell(plain, args.gpu, args.batch), cells[0]
        if stem_model:
            quantize(args.work / "stem.onnx", stem, options)
            cells[2] = cell(stem, args.gpu, args.batch)
        print(f"| {args.model.stem} | {precision.upper()} | {args.batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
