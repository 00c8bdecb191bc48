"""The call that led to a report, and how to spell it again with other options."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.core.recipe import PUBLIC_NAMES, Recipe, RecipeFile, flag_of, options_of
from pipeline.core.wording import PROGRAM
from pipeline.verify.findings import NextStep

# These stand in a command for paths that only the user knows.
OTHER_DATA, GPU_FILE = "CALIBRATION_DATA", "GPU_FILE.toml"
FUNCTIONS = {"run": "run", "verify": "verify_model", "build": "build_engine"}
# The values that undo an option. Any --percentile selects its method, so none undoes that.
NEUTRAL_VALUES = {
    each.name: each.default
    for each in fields(Recipe)
    if isinstance(each.default, str | int | float) and each.name != "percentile"
}


@dataclass(frozen=True)
class Invocation:
    """A call of `run` or `verify`. Its methods return a step that repeats it; a change to None drops an option."""

    float_path: Path
    candidate_path: Path | None  # None for `run`
    options: Mapping[str, Any]  # those that the user gave, in any way, under their public names
    file: RecipeFile | None = None
    needs_python: bool = False  # a model, data or a function was given in memory
    earlier_calib: Path | None = None  # what the candidate or the replayed plan was calibrated on
    plan_options: Mapping[str, Any] = field(default_factory=dict)  # and the options that it shows

    def again(self, text: str, **changes: Any) -> NextStep:
        """Returns the same command."""
        if self.candidate_path is None:
            return self.as_run(text, **changes)
        return self._step(text, "verify", [self.float_path, self.candidate_path], changes)

    def as_run(self, text: str, **changes: Any) -> NextStep:
        """Returns the command that quantizes the float model anew."""
        for name, value in self.plan_options.items():
            if name not in self.options:
                changes.setdefault(name, value)
        options = {**self.options, **changes}
        if not options.get("calib") and not options.get("plan"):
            changes["calib"] = str(self.earlier_calib or OTHER_DATA)
        if changes.get("calib") == OTHER_DATA and OTHER_DATA not in text:
            text += f" Give your calibration data as {OTHER_DATA}."
        if options.get("gpu") == GPU_FILE:
            text += f" Give your GPU's file as {GPU_FILE}."
        if options.get("overrides") and not self.file and not self.needs_python:
            text += " Add your --config, for its overrides."
        return self._step(text, "run", [self.float_path], changes)

    def as_build(self, text: str, model: Path, **changes: Any) -> NextStep:
        """Returns the command that builds a model's engine."""
        return self._step(text, "build", [model], changes)

    def _step(self, text: str, command: str, models: list[Path], changes: dict[str, Any]) -> NextStep:
        file = self.file
        in_file = file.values if file else {}
        for name in changes.keys() & in_file.keys() & NEUTRAL_VALUES.keys():
            if changes[name] is None:
                changes[name] = NEUTRAL_VALUES[name]
        # No flag can take these back.
        stuck = [name for name, value in changes.items() if value is None and name in in_file]
        if stuck and not self.needs_python and "overrides" not in in_file:
            file, in_file = None, {}  # flags can say all that the file does
        elif stuck and file:
            text += f" First remove {', '.join(stuck)} from {file.path}."
        if self.needs_python:
            return NextStep(checks=[], text=f"{text} {self._python_call(command, changes)}")

        words: list[Any] = [command, *models]
        if file:
            words += ["--config", file.path]
        taken = {PUBLIC_NAMES.get(option.name, option.name) for option in options_of(command)} - {"overrides"}
        for name, value in {**self.options, **changes}.items():
            if name in taken and value is not None and value != in_file.get(name):
                words += _flags(name, value)
        return shell_step(text, *words)

    def _python_call(self, command: str, changes: Mapping[str, Any]) -> str:
        keywords = []
        for name, value in changes.items():
            if value != self.options.get(name):
                keywords.append(f"{name}={value!r}")
        call = f"Call `{FUNCTIONS[command]}` with the same options"
        return f"{call}, but {', '.join(keywords)}." if keywords else f"{call}."


def shell_step(text: str, *words: object) -> NextStep:
    """Returns a step whose command is the program with these words, quoted for a POSIX shell."""
    command = [PROGRAM]
    for word in words:
        looks_like_a_flag = isinstance(word, Path) and str(word).startswith("-")
        command.append(f"./{word}" if looks_like_a_flag else str(word))
    return NextStep(checks=[], text=text, command=shlex.join(command))


def _flags(name: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    words = []
    for item in value if isinstance(value, list) else [value]:
        words += [flag_of(name), item]
    return words
