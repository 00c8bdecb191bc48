"""`accept`: building and checking the engine on the machine that will serve it, from a release or an export alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pipeline.build.backend_choice import choose_backend
from pipeline.build.job import for_this_gpu
from pipeline.build.runners import RUNNERS, open_runner, why_cannot_execute
from pipeline.core.engine import BACKEND_TITLES, ENGINE_NAMES, Backend
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, put_in_place, scratch_folder
from pipeline.core.options import BackendOptions, Compute, DataOptions, EngineOptions
from pipeline.core.output_folder import ACCEPTED, DEPLOY, MANIFEST, REJECTED_SUFFIX, SERVED_ENGINES
from pipeline.core.recipe import Recipe
from pipeline.core.target import load_target
from pipeline.core.wording import printable
from pipeline.execution import machine
from pipeline.execution.engine_file import read_engine
from pipeline.release.acceptance import Acceptance, record_path, save_acceptance, wrong_engines
from pipeline.release.deployment import Interface
from pipeline.release.export_folder import activate_waiting
from pipeline.serving.opening import OpenedRelease, open_release
from pipeline.stages.accept_checks import EngineTrial


class Tried(NamedTuple):
    """An engine in the scratch folder, where it goes if all pass, and what it showed."""

    engine: Path
    target: Path
    record: Acceptance


@dataclass(frozen=True)
class AcceptOutcome:
    """Each engine's record, by the path at which the engine now lies."""

    engines: dict[Path, Acceptance]

    @property
    def passed(self) -> bool:
        return all(record.verdict == "pass" for record in self.engines.values())

    @property
    def evidence(self) -> str:
        """`executed` if the engines ran, and else `built`."""
        return next(iter(self.engines.values())).evidence

    def summary(self) -> str:
        """Returns the verdict, and what each engine showed."""
        meaning = (
            "the engine ran here" if self.evidence == "executed" else "built and audited here; its results are unproven"
        )
        lines = [f"{'ACCEPTED' if self.passed else 'REJECTED'}: evidence {self.evidence}, {meaning}"]
        for path, record in self.engines.items():
            lines.append(f"engine   {printable(str(path))}")
            lines += [f"  {label:<9}{printable(text)}" for label, text in _details(record)]
        if not self.passed:
            lines.append("Do not serve it. Try another TensorRT version, or run the job again with --trt-version.")
        return "\n".join(lines)


def _details(record: Acceptance) -> Iterator[tuple[str, str]]:
    for text in record.failures:
        yield "failed", text
    if record.audit:
        yield "audit", f"{record.builder or 'another tool'}: {record.audit.summary()}"
    checks = record.engine_checks
    if checks and checks.compared:
        worst = min(checks.compared, key=lambda split: split.simulation_to_engine or 0)
        apart = (
            f"{worst.simulation_to_engine:.1f} dB, where quantization alone gives {worst.float_to_simulation:.1f} dB"
        )
        yield "compared", f"with its simulation on {record.data}; furthest in {worst.part}: {apart}"
    if checks and checks.latency:
        speedup = f", {checks.speedup:.2f} times FP16's speed" if checks.speedup else ""
        yield "latency", f"median {checks.latency.median_ms:.3g} ms, p99 {checks.latency.p99_ms:.3g} ms{speedup}"
    for text in record.notes:
        yield "note", text


def accept_command(folder: Path, given_engine: Path | None, recipe: Recipe, served: bool = True) -> AcceptOutcome:
    """Builds or takes the engines, checks them, and puts them where they are served only if all pass."""
    require = recipe.require if "require" in recipe.given_options else "executed"
    if require == "simulated":
        raise InputError("`accept` is about an engine, so --require simulated proves nothing. Give built or executed.")
    release = _open(folder, recipe)
    options = _engine_options(release, recipe)
    if require == "executed" or given_engine or recipe.min_speedup:
        _require_a_runner(options, may_only_build=not (given_engine or recipe.min_speedup))
    if require == "executed" and not recipe.compute_capability:
        options = replace(options, builder=for_this_gpu(options.builder))
    trial = EngineTrial(
        release, release.deployment, options, recipe.view(Compute), recipe.val, recipe.view(DataOptions)
    )
    with scratch_folder(release.folder, "copy of the release") as scratch:
        if given_engine:
            file = read_engine(given_engine)
            backend, copy = file.backend, scratch / given_engine.name
            copy.write_bytes(file.engine)  # what is checked is what is placed
            tried = [_try_given(trial, copy)]
        else:
            backend = _builder(release, replace(recipe.view(BackendOptions), require=require))
            interfaces, tried = _interfaces(release, served), []
            for number, interface in enumerate(interfaces):
                engine, is_last = scratch / f"{number}.engine", interface is interfaces[-1]
                tried.append(_try_own(replace(trial, interface=interface), backend, engine, require, timed=is_last))
        for each in tried:
            if require == "executed" and each.record.evidence != "executed" and not each.record.failures:
                raise InputError(
                    f"The engine's outputs cannot be compared. {' '.join(each.record.notes)} Give --require built."
                )
        outcome = AcceptOutcome(_place(folder, tried, given_engine))
    if outcome.passed and release.deployment.engine_target and backend == "tensorrt":
        activate_waiting(folder)
    return outcome


def _interfaces(release: OpenedRelease, served: bool) -> list[Interface]:
    """Returns the graphs to build: those whose files are here, or else the model, whose absence is then reported."""
    wanted: list[Interface] = [release.deployment]
    if served and release.deployment.served:
        wanted.append(release.deployment.served)
    return [each for each in wanted if release.has_model(each)] or wanted[:1]


def _try_given(trial: EngineTrial, engine: Path) -> Tried:
    """Checks another tool's engine against the graph whose inputs and outputs it has, or else against the model."""
    if reason := why_cannot_execute(engine, trial.options):
        raise _cannot_run(reason)
    served = trial.release.deployment.served
    with open_runner(engine, trial.options) as runner:
        if served and {*runner.input_names, *runner.output_names} == served.tensor_names:
            trial = replace(trial, interface=served)
        record = trial.inspect(runner)
        if not record.failures:
            trial.execute(runner, record, timed=True)
    return Tried(engine, _target(trial.release, trial.interface, runner.backend, record), record)


def _try_own(trial: EngineTrial, backend: Backend, engine: Path, require: str, timed: bool) -> Tried:
    """Builds an engine, and executes it where this machine can."""
    release, record = trial.release, trial.build(backend, engine)
    reason = why_cannot_execute(engine, trial.options)
    if reason and require == "executed":
        raise _cannot_run(reason)
    if reason is None and not record.failures:
        with open_runner(engine, trial.options) as runner:
            trial.execute(runner, record, timed)
    target = _target(release, trial.interface, backend, record)
    if record.wrong_engines:
        in_service = target if release.deployment.engine_target else release.engine_of(trial.interface)
        if in_service and in_service.is_file():
            _try_engine_in_service(trial, in_service, record)
    return Tried(engine, target, record)


def _try_engine_in_service(trial: EngineTrial, engine: Path, failed: Acceptance) -> None:
    """Checks the engine that would go on serving. Two builds differ in their bytes, but may share a fault."""
    if why_cannot_execute(engine, trial.options):
        return
    record = trial.record_of(engine)
    # One that cannot be loaded here serves nothing.
    with suppress(MachineError), open_runner(engine, trial.options) as runner:
        trial.execute(runner, record, timed=False)
        failed.wrong_engines += record.wrong_engines
        fate = "is wrong too, and is no longer served" if record.wrong_engines else "passes, and is still served"
        failed.notes.append(f"The earlier {engine.name} {fate}.")


def _cannot_run(reason: str) -> MachineError:
    return MachineError(f"The engine cannot run here: {reason.rstrip('.')}.")


def _open(folder: Path, recipe: Recipe) -> OpenedRelease:
    if not (folder / DEPLOY).is_file():
        inside = [str(path.parent) for pattern in ("*/", "*/*/") for path in sorted(folder.glob(pattern + DEPLOY))]
        remedy = f"Give one of {', '.join(inside)}" if inside else "Give a folder that `run` or `export` wrote"
        raise InputError(f"{folder} has no {DEPLOY}. {remedy}.")
    is_export = not (folder / MANIFEST).is_file() and open_release(folder, {}, False).deployment.engine_target
    release = open_release(folder, {"decoder": recipe.decoder}, check=not is_export)
    if not release.deployment.runtime.startswith("tensorrt"):
        raise InputError(f"{folder} is for {release.deployment.runtime}, which builds no engine. Serve it as it is.")
    return release


def _engine_options(release: OpenedRelease, recipe: Recipe) -> EngineOptions:
    """Returns the options with the release's own settings. Only the workspace may differ, as memory does."""
    options, settings = recipe.view(EngineOptions), release.deployment.settings
    if missing := sorted(set(settings.plugins) - {library.name for library in recipe.plugin}):
        # A release is data: no library is loaded because it names one.
        raise InputError(f"{release.folder} was built with {missing[0]}. Give this machine's build of it as --plugin.")
    workspace = settings.workspace if recipe.workspace is None else recipe.workspace
    return replace(options, builder=replace(options.builder, tf32=settings.tf32, workspace=workspace))


def _require_a_runner(options: EngineOptions, may_only_build: bool) -> None:
    gpu = machine.find_gpu()
    reason = gpu if isinstance(gpu, str) else RUNNERS[options.runner].lacking()
    if reason:
        otherwise = ", or give --require built to build and audit only" if may_only_build else ""
        raise MachineError(f"No engine can run: {reason}. Run `accept` on the machine that will serve it{otherwise}.")


def _builder(release: OpenedRelease, choice: BackendOptions) -> Backend:
    if release.deployment.engine_target and choice.backend == "auto" and choice.require == "executed":
        choice = replace(choice, backend="tensorrt")  # no server loads TensorRT-RTX's engines
    backend, _ = choose_backend(choice, release.plan.target if release.plan else load_target("tensorrt"))
    assert backend is not None
    return backend


def _target(release: OpenedRelease, interface: Interface, backend: Backend, record: Acceptance) -> Path:
    folder, wanted = release.folder, release.deployment.engine_target
    if wanted and backend == "tensorrt":
        if not (folder / wanted).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder / DEPLOY} puts the engine outside its folder, at {wanted}. Export again.")
        return folder / wanted
    if wanted:
        record.notes.append(f"The server cannot load {BACKEND_TITLES[backend]}'s engines, so {wanted} is not written.")
    return folder / ACCEPTED / (ENGINE_NAMES if interface is release.deployment else SERVED_ENGINES)[backend]


def _place(folder: Path, tried: list[Tried], given: Path | None) -> dict[Path, Acceptance]:
    """Moves the engines to their targets if all passed. An earlier engine that passed stays otherwise."""
    has_failed = any(each.record.failures for each in tried)
    earlier, placed = wrong_engines(folder), {}
    for engine, target, record in tried:
        if has_failed:
            record.verdict = "fail"
            record.failures = record.failures or ["The release's other engine failed."]
            _withdraw(folder, target, given, record)
            record.wrong_engines = sorted({*record.wrong_engines, *earlier})
        rejected = folder / ACCEPTED / (target.name + REJECTED_SUFFIX)  # never in the folder of a Triton version
        path = rejected if has_failed else target
        _put(engine, record, path)
        if not has_failed:
            rejected.unlink(missing_ok=True)
            record_path(rejected).unlink(missing_ok=True)
        placed[path] = record
    return placed


def _put(engine: Path, record: Acceptance, path: Path) -> None:
    """Moves an engine and its record into place. A new folder appears whole, as Triton fails on an empty one."""
    new = engine.with_suffix(".folder") / path.name
    save_acceptance(record, new)
    engine.replace(new)
    if path.parent.is_dir():
        put_in_place({record_path(new): record_path(path), new: path}, mounted_too=True)
    else:
        put_in_place({new.parent: path.parent}, mounted_too=True)


def _withdraw(folder: Path, target: Path, given: Path | None, record: Acceptance) -> None:
    """Takes a wrong engine from the places in the folder where a server would find it."""
    if target.is_file() and hash_file(target) in record.wrong_engines:
        target.unlink()
        record_path(target).unlink(missing_ok=True)
        with suppress(OSError):  # so that Triton goes back to the version before
            target.parent.rmdir()
    if not record.wrong_engines or not given or not given.is_file() or given.name.endswith(REJECTED_SUFFIX):
        return
    if given.resolve().is_relative_to(folder.resolve()):
        given.replace(given.with_name(given.name + REJECTED_SUFFIX))
    else:  # it may be another model's, which was named by mistake
        record.notes.append(f"{given.name} lies outside this folder, and is left there. Let no server load it.")
