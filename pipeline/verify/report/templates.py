"""The pages' templates, in which all text is escaped."""

import re
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from pipeline.core.sqnr import to_decibels
from pipeline.core.wording import counted, printable
from pipeline.verify.figures import QUOTED_COMMAND, decibels, figure

FLAG = re.compile(r"(?<= )--[a-z][a-z0-9-]*")


def page_template(name: str) -> jinja2.Template:
    """Returns a template of this folder."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters.update(
        figure=figure,
        counted=counted,
        prose=_prose,
        decibels=lambda value: "" if value is None else decibels(value),
        noise=lambda share: decibels(to_decibels(share)),
        percent=lambda share, digits=2: f"{share:.{digits}%}",
    )
    return environment.get_template(name)


def _prose(text: str) -> Markup:
    """Escapes the text, and marks up trt-pipeline commands and flags as code."""
    with_commands = QUOTED_COMMAND.sub(r"<code>\1</code>", escape(printable(text)))
    return Markup(FLAG.sub(r"<code>\g<0></code>", with_commands))
