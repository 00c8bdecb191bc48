"""Many tools skip any folder named `build`, and pipeline/build/ is source."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix()
    for path in (ROOT / "pipeline").rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
}
BUILDER = "pipeline/build/builder.py"


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **{"cwd": ROOT} | options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "site")
        yield archive, folder


def test_the_wheel_holds_every_file_and_a_small_demo(wheel):
    sizes = {entry.filename: entry.file_size for entry in wheel[0].infolist()}
    assert BUILDER in SOURCES <= sizes.keys()
    assert sum(size for name, size in sizes.items() if name.startswith("pipeline/demo/")) < 1_000_000


def test_the_wheel_works_outside_the_checkout(wheel):
    site = wheel[1] / "site"
    code = "import pipeline.build.builder as found, pipeline.cli as cli; cli.execute(['doctor']); print(found.__file__)"
    said = output(sys.executable, "-c", code, cwd=wheel[1], env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site / BUILDER) in said and "onnxruntime" in said


SERVING = """
from pipeline.cli import execute
import trt_pipeline
commands = [
    "demo --effort fast --backend simulate --min-retention 0.9",
    "predict out/demo out/demo/inputs/images/val --save seen",
    "export out/demo --format triton",
    "export out/demo --format deepstream",
]
print([execute(command.split()) for command in commands], trt_pipeline.__file__)
"""


def test_the_wheel_runs_the_demo_and_serves_it(wheel):
    site = wheel[1] / "site"
    said = output(sys.executable, "-c", SERVING, cwd=wheel[1], env=os.environ | {"PYTHONPATH": str(site)})
    assert f"[0, 0, 0, 0] {site}" in said


def test_git_ignores_no_source():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    listed = output("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    assert {*SOURCES, "tests/build/test_classic.py"} <= set(listed)


def test_the_linter_and_the_type_checker_see_it():
    from mypy.find_sources import create_source_list
    from mypy.main import process_options

    assert str(ROOT / BUILDER) in output(sys.executable, "-m", "ruff", "check", "--show-files", ".").splitlines()
    options = process_options(["--config-file", str(ROOT / "pyproject.toml")], require_targets=False)[1]
    sources = create_source_list([str(ROOT / folder) for folder in options.files], options)
    assert "pipeline.build.builder" in {source.module for source in sources}
