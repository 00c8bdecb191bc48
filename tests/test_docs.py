"""The docs, run as a reader would: in a folder with the demo's model.onnx and data.yaml, and a finished run in out/.

Commands in `sh` blocks run as they stand. Those in `console` blocks name the reader's own files or need a GPU, so
other tests cover them, and here they are only parsed.
"""

import ast
import dataclasses
import pkgutil
import re
import shlex
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import typer

import pipeline
from pipeline import build_engine
from pipeline.cli import execute
from pipeline.cli.commands import app
from pipeline.core.graph.model_file import load_model
from pipeline.core.plan import Rule
from pipeline.core.recipe import PUBLIC_NAMES, Recipe
from pipeline.core.recipe_file import FIELDS, make_recipe
from pipeline.demo.dataset import write_demo
from pipeline.execution.runtime import load_runtime
from pipeline.quantization.sequence import switches
from pipeline.serving import frame_times

pytest_plugins = ["tests.standins.machine"]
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
    """Blocks that run anywhere, as opposed to files and to the snippets that need a GPU."""
    found = [block for block in blocks(page, "python") if block not in files(page).values()]
    return [
        block for block in found if block not in GPU_SNIPPETS and page != "pytorch.md"
    ]  # tests/eager runs that page


GPU_SNIPPETS = blocks("engines.md", "python")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    model, data = map(str, write_demo(folder, calib=96, val=200))
    assert execute(["run", model, "--calib", data, "--val", data, "--out", str(folder / "out")]) == 0
    return folder


def test_documented_commands_and_programs_pass(finished_run, monkeypatch, subtests):
    monkeypatch.chdir(finished_run)
    monkeypatch.setattr(frame_times, "MOST_FRAMES", 10)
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
    """Every flag exists, and every value passes the recipe's validation."""
    for name, *arguments in commands(page, "console"):
        context = typer.main.get_command(app).commands[name].make_context(name, arguments)
        given = {key: value for key, value in context.params.items() if key in FIELDS and value not in (None, (), [])}
        assert make_recipe(**given).given_options == given.keys()


def test_the_gpu_snippets_run_on_a_stand_in(classic, tmp_path, monkeypatch):
    controls = classic()
    monkeypatch.chdir(tmp_path)
    model, _ = write_demo(tmp_path, calib=3, val=1)
    build_engine(model, out="out")
    runner_snippet, calibrator_snippet = GPU_SNIPPETS

    batch = np.zeros(load_model(model).inputs[0].static_shape or (1, 3, 128, 128), np.float32)
    exec(runner_snippet, names := {"batch": batch})
    assert list(names["outputs"]) == load_model(model).output_names

    trt = load_runtime("tensorrt").trt
    from polygraphy.backend.trt import network_from_onnx_path

    builder, network, _ = network_from_onnx_path(str(model), strongly_typed=False)
    names = {"trt": trt, "builder": builder, "network": network, "config": builder.create_builder_config()}
    exec(calibrator_snippet, names)
    assert names["engine"] is not None and len(controls.calibration_batches) == 3


def public_names():
    return set(re.findall(r"`((?:trt_)?pipeline(?:\.\w+)+)`", TEXT["api.md"]))


def test_every_public_name_exists():
    assert {f"trt_pipeline.{name}" for name in pipeline.__all__} <= public_names()
    for name in public_names() - {"pipeline.eager", "trt_pipeline.eager"}:  # they need torch
        assert pkgutil.resolve_name(name) is not None


def test_the_api_page_lists_every_import_that_docs_and_copied_scripts_show():
    sources = [block for page in PAGES for block in blocks(page, "python")]
    sources += [path.read_text() for path in (ROOT / "scripts").glob("yolo_*.py")]
    imports = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    shown = {
        f"{node.module}.{alias.name}" for node in imports if node.module.startswith("pipeline") for alias in node.names
    }
    assert len(shown) > 5 and shown <= public_names()


def test_the_manual_explains_every_rule_and_every_pass_that_can_be_left_out():
    assert [name for name in get_args(Rule) if f"`{name}`" not in TEXT["release.md"]] == []
    assert [name for name in switches() if f"`{name}`" not in TEXT["quantization.md"]] == []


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
