"""Checks that the right things are compared, and that the verdict goes into the folder that it is about."""

from pathlib import Path

from pipeline.build.record import load_build
from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, read_record
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import hash_external_data, load_model
from pipeline.core.graph.nodes import all_nodes
from pipeline.core.graph.operators import is_integer_operator, is_qdq
from pipeline.core.output_folder import BUILD_RECORD, ENGINES, FLOAT_MODEL, MANIFEST, MODEL, REJECTED_SUFFIX
from pipeline.verify.candidate import Candidate


def check_reference(model: Model, candidate_path: Path, candidate: Candidate) -> None:
    """Raises InputError if FLOAT is quantized, unless it is the QAT model that the candidate was made from."""
    if not _is_quantized(model):
        return
    is_repeated = candidate.model is not None and candidate.model.digest == model.digest
    if not is_repeated and _holds(candidate_path.with_name(FLOAT_MODEL), model):
        return
    if candidate.model is not None and not _is_quantized(candidate.model):
        remedy = "If the arguments are swapped, give the float model first."
    else:
        remedy = f"Give the float model. For a QAT model, use `run`, or verify the {MODEL} that `quantize` writes."
    raise InputError(f"FLOAT is {model.label}, which is quantized, so it cannot show what quantization lost. {remedy}")


def check_source(model: Model, out: Path) -> None:
    """Raises InputError if the model to quantize is the folder's own result, which would become its own reference."""
    if _is_quantized(model) and _holds(out / MODEL, model) and not _holds(out / FLOAT_MODEL, model):
        raise InputError(f"{model.label} is the quantized model of {out}. Give the float model that it was made from.")


def check_folder(out: Path, model: Model, candidate_path: Path, candidate: Candidate) -> None:
    """Raises InputError if the verdict would take the place of one on another model or engine."""
    names = (MODEL, *ENGINES, *(name + REJECTED_SUFFIX for name in ENGINES))
    held = [out / name for name in names if (out / name).is_file()]
    if held and not _is_of_folder(out, held, candidate):
        raise InputError(
            f"{out} holds {held[0].name}, which a verdict on {candidate_path} would not be about. "
            f"Choose another --out, or verify {held[0]}."
        )
    is_stale = candidate.build is not None and candidate.model_path is None
    if is_stale and (out / MODEL).is_file():
        raise InputError(f"{candidate_path} was not built from {out / MODEL} as it is now. Run `build` again.")
    manifest = read_record(out / MANIFEST)
    if manifest.get("verdict") != "fail":
        return
    is_repeated = candidate.model is not None and candidate.model.digest == model.digest
    if is_repeated and not held and manifest.get("candidate") != manifest.get("float_model"):
        raise InputError(
            f"{out} holds a failed verdict, which comparing {model.label} with itself cannot lift. "
            "Give the quantized model as CANDIDATE, or choose another --out."
        )
    source = out / FLOAT_MODEL
    if held and source.is_file() and not _holds(source, model):
        raise InputError(
            f"{out} failed its gate, and {model.label} is not the float model that it was made from. "
            f"Give {source} as FLOAT, or choose another --out."
        )


def _is_of_folder(out: Path, held: list[Path], candidate: Candidate) -> bool:
    """Whether the candidate is the folder's engine or model, or the model that the folder's engine came from."""
    if candidate.engine_path and hash_file(candidate.engine_path) in map(hash_file, held):
        return True
    path = candidate.model_path
    if path is None:
        return False
    if (out / MODEL).is_file():
        return hash_file(path) == hash_file(out / MODEL) and hash_external_data(path) == hash_external_data(out / MODEL)
    if not (out / BUILD_RECORD).is_file():
        return False
    record = load_build(out / BUILD_RECORD)
    return record.is_of(path) or (out / record.model).resolve() == path.resolve()


def _is_quantized(model: Model) -> bool:
    return any(is_qdq(node) or is_integer_operator(node) for node in all_nodes(model.proto.graph))


def _holds(path: Path, model: Model) -> bool:
    """Whether the file has this graph and these weights, however it stores them."""
    try:
        return load_model(path).digest == model.digest
    except InputError:
        return False
