"""manifest.json binds a verdict to the files, data, recipe and libraries that it is about."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, hash_values, write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.model_file import external_data, load_model
from pipeline.core.locations import is_inside, located
from pipeline.core.output_folder import ENGINES, LAST_GOOD, MANIFEST, MODEL, REPORT, STEPS, is_plain_name
from pipeline.core.recipe import Evidence
from pipeline.core.wording import counted, printable
from pipeline.release.cache import code_digest, library_versions
from pipeline.verify.report.schema import DataFacts, FileFacts, Report, reaches

FROM_REPORT = ("verdict", "evidence", "float_model", "candidate", "engine", "validation", "calibration", "recipe")


class Manifest(Record):
    """The content of manifest.json."""

    format: Literal["trt-pipeline-manifest"] = "trt-pipeline-manifest"
    version: Literal[1, 2] = 2
    verdict: Literal["pass", "fail"]
    evidence: Evidence
    files: dict[str, str]  # name in the folder: SHA-256
    dependencies: dict[str, str] = Field(default_factory=dict)  # recorded path: SHA-256
    float_model: FileFacts
    candidate: FileFacts
    engine: FileFacts | None
    validation: DataFacts
    calibration: DataFacts | None
    recipe: dict[str, Any]
    recipe_sha256: str
    libraries: dict[str, str]
    code_sha256: str
    seal: str = ""  # a hash of all the above; it shows an edit, and is no signature

    def inner_dependencies(self) -> set[str]:
        """Returns the hashes of the dependencies that lie in the folder."""
        return {digest for name, digest in self.dependencies.items() if is_inside(name)}

    def expected_seal(self) -> str:
        """Returns the hash of every field except `seal`."""
        is_version_1 = self.version == 1 and not self.dependencies  # which was sealed without that key
        unsealed = {"seal", "dependencies"} if is_version_1 else {"seal"}
        return hash_values(self.model_dump(mode="json", exclude=unsealed))


@dataclass(frozen=True)
class ReleaseCheck:
    """The result of checking a folder against its manifest."""

    folder: Path
    manifest: Manifest | None
    problems: list[str]

    @property
    def passed(self) -> bool:
        return not self.problems

    def summary(self) -> str:
        """Returns the result and each problem as text."""
        if self.passed and self.manifest:
            lines = [f"{self.folder}: OK", *self._what_is_covered(self.manifest)]
        else:
            lines = [f"{self.folder}: NOT FIT FOR RELEASE", *self.problems]
            if (self.folder / LAST_GOOD / MANIFEST).is_file():
                lines.append(f"The last release that passed is in {self.folder / LAST_GOOD}.")
        return "\n  ".join(map(printable, lines))

    def _what_is_covered(self, manifest: Manifest) -> Iterator[str]:
        files = counted(len(manifest.files), "file")
        yield f"Verdict pass, evidence {manifest.evidence}; {files} match the manifest."
        judged = manifest.engine or manifest.candidate
        if judged.sha256 not in (*manifest.files.values(), *manifest.inner_dependencies()):
            yield f"The verdict is about {judged.name}, which is not in this folder: SHA-256 {judged.sha256}."
        for name, digest in manifest.dependencies.items():
            if not located(self.folder, name).is_file():
                yield f"It depends on {name}, which is not here: SHA-256 {digest}."


def write_manifest(path: Path, report: Report, files: dict[str, str], dependencies: dict[str, str]) -> None:
    """Writes the manifest for a report. `files` maps each file of the release to its SHA-256."""
    manifest = Manifest(
        **{name: getattr(report, name) for name in FROM_REPORT},
        files=dict(sorted(files.items())),
        dependencies=dependencies,
        recipe_sha256=hash_values(report.recipe),
        libraries=library_versions(),
        code_sha256=code_digest(),
    )
    manifest.seal = manifest.expected_seal()
    write_atomic(path, json.dumps(manifest.model_dump(mode="json"), indent=1) + "\n")


def load_manifest(path: Path) -> Manifest:
    """Reads and validates a manifest.json."""
    return load_record(path, Manifest, "Restore it, or run `verify` again.", _migrate)


def _migrate(values: dict[str, Any]) -> None:
    """Keeps the version, which the seal covers."""
    values.setdefault("version", 1)


def check_release(folder: Path, evidence: Evidence = "simulated", optional: Collection[str] = ()) -> ReleaseCheck:
    """Checks that the folder is, byte for byte, a release that passed with at least this evidence.

    The `optional` files may be absent.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that `run` or `verify` wrote.")
    if not (folder / MANIFEST).is_file():
        inside = [str(path.parent) for path in sorted(folder.glob(f"*/{MANIFEST}")) if path.parent.name != LAST_GOOD]
        remedy = f"Give one of the releases inside it: {', '.join(inside)}" if inside else "Run `verify`"
        return ReleaseCheck(folder, None, [f"There is no {MANIFEST}: nothing here has a verdict. {remedy}."])
    manifest = load_manifest(folder / MANIFEST)
    problems = []
    for name, digest in manifest.files.items():
        if not is_plain_name(name):
            problems.append(f"{name} is missing.")
        elif name not in optional or (folder / name).exists():
            problems += _changed_file(folder, name, digest)
    for name, digest in manifest.dependencies.items():
        if is_inside(name) or located(folder, name).is_file():  # another machine may lack a file outside the folder
            problems += _changed_file(folder, name, digest)
    problems += _about_another_file(folder, manifest)
    if manifest.version == 1 and not problems and (folder / MODEL).is_file():
        problems += _changed_weights(folder, manifest)
    for name in STEPS:
        if name not in (*manifest.files, MANIFEST) and (folder / name).exists():
            problems.append(f"{name} was put here after the verdict, which does not cover it.")
    if manifest.seal != manifest.expected_seal() or REPORT not in manifest.files:
        problems.append(f"{MANIFEST} has been edited.")
    if manifest.verdict != "pass":
        problems.append("The verdict is fail: report.html says why.")
    if not reaches(manifest.evidence, evidence):
        problems.append(f"The evidence is {manifest.evidence}, and {evidence} is required.")
    return ReleaseCheck(folder, manifest, problems)


def _about_another_file(folder: Path, manifest: Manifest) -> list[str]:
    """A folder of reports alone may speak for a file elsewhere. One with a release of its own may not."""
    judged = manifest.engine or manifest.candidate
    held = {manifest.files[name] for name in (MODEL, *ENGINES) if name in manifest.files}
    has_release = bool(held) or (folder / LAST_GOOD / MANIFEST).is_file()
    covered = held | manifest.inner_dependencies()
    if manifest.verdict == "pass" and has_release and covered.isdisjoint((judged.sha256, manifest.candidate.sha256)):
        return [f"The verdict is about {judged.name}, not about this folder's model or engine. Run `verify` on those."]
    return []


def _changed_weights(folder: Path, manifest: Manifest) -> list[str]:
    """Version 1 lists no dependencies, but the candidate's digest covers its external weights."""
    if manifest.files.get(MODEL) != manifest.candidate.sha256 or not external_data(folder / MODEL):
        return []
    try:
        is_same = load_model(folder / MODEL).exact_digest() == manifest.candidate.content
    except InputError as error:
        return [str(error)]
    return [] if is_same else [f"The external weights of {MODEL} have changed since the verdict."]


def _changed_file(folder: Path, name: str, digest: str) -> list[str]:
    path = located(folder, name)
    if not path.is_file():
        return [f"{name} is missing."]
    try:
        if hash_file(path) == digest:
            return []
    except OSError as error:
        return [f"{name} cannot be read: {error.strerror}."]
    return [f"{name if is_inside(name) else path} has changed since the verdict."]
