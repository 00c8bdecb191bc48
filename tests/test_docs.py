"""The docs, run as a reader would: in a folder with the demo's model.onnx and data.yaml, and a finished run in out/.

Commands in `sh` blocks run as they stand. Those in `console` blocks name the reader's own files or need a GPU, so
other tests cover them, and here they are only parsed.
"""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from pipeline.cli import execute
from pipeline.cli.commands import app
from pipeline.core.recipe import PUBLIC_NAMES, Recipe
from pipeline.demo.files import write_demo

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT[page], re.DOTALL | re.MULTILINE)


def commands(page, language):
    lines = (line.removeprefix("$ ") for block in blocks(page, language) for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trt-pipeline ")]


def files(page):
    """Blocks that start with a file's name."""
    found = (re.match(r"# (\w+\.\w+)\n", block) for language in ("toml", "python") for block in blocks(page, language))
    return {match[1]: match.string for match in found if match}


def programs(page):
    return [block for block in blocks(page, "python") if block.startswith("import pipeline\n")]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    model, data = map(str, write_demo(folder))
    assert execute(["run", model, "--calib", data, "--val", data, "--out", str(folder / "out")]) == 0
    return folder


def test_documented_commands_and_programs_pass(finished_run, monkeypatch, subtests):
    monkeypatch.chdir(finished_run)
    shutil.copytree("out", "pristine")
    for page in PAGES:
        for name, content in files(page).items():
            Path(name).write_text(content, encoding="utf-8")
        for command in commands(page, "sh"):
            with subtests.test(f"{page}: {shlex.join(command)}"):
                assert execute(command) == 0
        for program in programs(page):
            with subtests.test(f"{page}: a program"):
                exec(program, {})
        shutil.rmtree("out")
        shutil.copytree("pristine", "out")


@pytest.mark.parametrize("page", PAGES)
def test_other_commands_parse(page):
    for name, *arguments in commands(page, "console"):
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).params is not None


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[page]):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in TEXT["README.md"]] == ["README.md"]


def test_every_option_is_documented():
    everything = "".join(TEXT.values())
    names = (PUBLIC_NAMES.get(field.name, field.name) for field in dataclasses.fields(Recipe) if field.metadata["help"])
    assert [name for name in names if not re.search(rf"--{name.replace('_', '-')}(?![\w-])", everything)] == []


def test_the_architecture_page_matches_the_code():
    named = set(re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", TEXT["architecture.md"]))
    packages = {f"{path.parent.name}/" for path in (ROOT / "pipeline").glob("*/__init__.py")}
    assert packages <= named
    assert [name for name in named if not (ROOT / "pipeline" / name).exists() and not (ROOT / name).exists()] == []
