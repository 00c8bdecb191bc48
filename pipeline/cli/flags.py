"""Turning the recipe's fields into a command's flags, and listing flags and commands under headings."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from pipeline.core.errors import InputError
from pipeline.core.recipe import COMMAND_OPTIONS, choices_of, flag_of, options_of

Command = Callable[..., None]
MAIN, OTHER = "Main options", "Other options"
# The headings in their order, each with its sections and single options. An option's name wins over its section.
HEADINGS = {
    "Data and labels": ("calib", "val", "data"),
    "Images": ("preprocess", "size", "resize", "mean", "std", "channel_order", "serve"),
    "Text and audio": ("tokenizer", "text_column", "label_column", "max_tokens", "charset", "sample_rate", "waveform"),
    "How the outputs are read": ("task", "layout", "decoder", "ignore_index", "conf", "metric"),
    "Where it will run": ("speed", "target", "precision"),
    "Quantization": ("calibrate", "quantize", "search_retention"),
    "The engine": ("build", "runner"),
    "What may pass": ("budget", "gate"),
    OTHER: ("out", "machine"),
}
FEW_OPTIONS = 10  # up to this many need no headings
LONGEST_CHOICES = 22  # characters; more would push an option's text onto a line of its own
# What users of trtexec, Polygraphy and Ultralytics try first, and what does that here.
FOREIGN_FLAGS = {
    "--int8": "--precision int8",
    "--fp8": "--precision fp8",
    "--fp16": "--precision fp16",
    "--half": "--precision fp16",
    "--best": "--precision auto",
    "--data": "--calib DATA and --val DATA",
    "--imgsz": "--size HxW",
    "--saveEngine": "--out DIR",
    "--output": "--out DIR",
    "-o": "--out DIR",
}


def add_flags(command: Command, first: Sequence[str], own_help: Mapping[str, str]) -> None:
    """Gives a command's `**options` a flag for each of its options, and --config.

    The options in `first` open its help. `own_help` replaces the text and the default that an option shows.
    """
    if command.__name__ not in COMMAND_OPTIONS:
        return
    options = [option for option in options_of(command.__name__) if option.metadata["help"]]
    flags = {}
    for option in options:
        is_main = option.name in first or len(options) <= FEW_OPTIONS
        flags[option.name] = _flag(option, MAIN if is_main else _heading(option), own_help.get(option.name))
    text = "A TOML recipe with any of these options. Flags win over it."
    config = typer.Option(None, "--config", metavar="FILE", help=text, rich_help_panel=MAIN)
    flags["config"] = _parameter("config", config, str)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    for name in first:
        parameters.append(flags.pop(name))
    parameters += flags.values()
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}


def _heading(option: dataclasses.Field[Any]) -> str:
    for key in (option.name, option.metadata["section"]):
        for heading, members in HEADINGS.items():
            if key in members:
                return heading
    return OTHER


def _flag(option: dataclasses.Field[Any], heading: str, own_help: str | None) -> inspect.Parameter:
    """Returns the flag for a recipe field.

    Its default is None, so that a recipe file can supply the value. The recipe validates the choices.
    """
    flag, text, metavar = flag_of(option.name), option.metadata["help"], option.metadata["metavar"]
    choices = choices_of(option)
    kind: Any = str
    if get_origin(option.type) is tuple:
        kind = list[str]
    elif option.type is bool:
        kind, flag = bool, f"{flag}/--no-{flag[2:]}"
    elif choices:
        metavar = "|".join(choices)
        if len(metavar) > LONGEST_CHOICES:
            sentence, bracket, default = text.partition(" [default")
            metavar, text = "NAME", f"{sentence} One of {', '.join(choices)}.{bracket}{default}"
    for number in (int, float):
        if number in (option.type, *get_args(option.type)):
            kind, metavar = number, metavar or "N"
    if option.default not in (None, ()) and kind is not bool:
        text += f" [default: {option.default}]"
    info = typer.Option(None, flag, help=own_help or text, metavar=metavar, show_default=False, rich_help_panel=heading)
    return _parameter(option.name, info, kind)


def _parameter(name: str, option: Any, kind: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=Optional[kind])  # noqa: UP045


# Typer shows its panels only through rich, whose tables would double the time of --help.
class OptionsUnderHeadings(TyperCommand):
    """A command whose help groups the options, and which knows other tools' names for its flags."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer would put braces around each argument."""
        arguments = [str(each.metavar) for each in self.params if each.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", MAIN, *HEADINGS)}
        for parameter in self.params:
            record = parameter.get_help_record(ctx)
            if record and parameter.param_type_name == "argument":
                rows["Arguments"].append((parameter.metavar or record[0], record[1]))
            elif record:
                rows[getattr(parameter, "rich_help_panel", None) or MAIN].append(record)
        _write_sections(formatter, rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for parameter in self.params for flag in parameter.opts}
        for word in args:
            flag = word.partition("=")[0]
            advice = FOREIGN_FLAGS.get(flag, "").split(" and ")
            taken = [each for each in advice if each.partition(" ")[0] in own]
            if taken:
                raise InputError(f"`{self.name}` has no option {flag}. Give {' and '.join(taken)}.")
        return super().parse_args(ctx, args)


class CommandsUnderHeadings(TyperGroup):
    """The program, whose help groups the commands."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Answers --help before any parsing, for which Typer imports pydantic."""
        if len(args) == 2 and args[0] in self.commands and args[1] in ctx.help_option_names:
            command = self.commands[args[0]]
            typer.echo(command.get_help(command.context_class(command, ctx, args[0])))
            raise typer.Exit
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            assert isinstance(command, TyperCommand)
            rows.setdefault(str(command.rich_help_panel), []).append((name, str(command.help).partition("\n")[0]))
        _write_sections(formatter, rows)


def _write_sections(formatter: Any, rows: Mapping[str, list[tuple[str, str]]]) -> None:
    for heading, listed in rows.items():
        if listed:
            with formatter.section(heading):
                formatter.write_dl(listed)
