from pathlib import Path

import pytest

from pipeline.core.errors import InputError
from pipeline.core.formats import read_toml
from pipeline.core.recipe_file import make_recipe

FORMATS = Path(__file__).parents[1] / "formats"
TEXT = 'calib = "data/train"\nmin-retention = 0.98\nfloat = "fp16"\nfp32 = "Conv"\nmean = [0.5, 0.5, 0.5]\n'


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("/", "\\").replace('"', "'").encode(),
        TEXT.replace("/", "\\\\").encode(),
        ("# café\n" + TEXT).encode(),
    ],
)
def test_a_recipe_reads_alike_however_it_was_saved(tmp_path, content):
    (tmp_path / "r.toml").write_bytes(content)
    wanted = make_recipe(
        calib=tmp_path / "data/train", min_retention=0.98, float="fp16", fp32=["Conv"], mean="0.5,0.5,0.5"
    )
    assert make_recipe(tmp_path / "r.toml") == wanted


def test_options_win_over_the_file(tmp_path):
    (tmp_path / "r.toml").write_text(TEXT)
    recipe = make_recipe(tmp_path / "r.toml", min_retention=0.9, float=None)
    assert (recipe.min_retention, recipe.float_type) == (0.9, "fp16")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("min_retension = 1", "Did you mean 'min_retention'"),
        ("min_retention = 99", "`min_retention` of .*r.toml is 99.* such as 0.99"),
        ("min_retention = nan", "min_retention"),
        ("effort = 'slow'", "'fast' or 'standard'"),
        ("version = 2", "Upgrade"),
        ("calib = ", "not valid TOML"),
        ("overrides = 3", "overrides"),
        ("[[overrides]]\nmethod = 'max'", "either `node` or `tensor`"),
        ("[[overrides]]\nnode = 'a'\ntreshold = 1", "Did you mean 'threshold'"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, words):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        make_recipe(tmp_path / "r.toml")


def test_a_choice_may_be_in_capitals():
    assert make_recipe(precision="INT8", float="FP16") == make_recipe(precision="int8", float="fp16")


def test_a_version_1_recipe_opens():
    recipe = make_recipe(FORMATS / "recipe.toml")
    assert (recipe.calib, recipe.float_type, recipe.overrides[0].threshold) == (FORMATS / "data.yaml", "fp16", 6.0)


def test_a_percentile_selects_its_method():
    assert (make_recipe(percentile=99).method, make_recipe().method) == ("percentile", None)


def test_the_default_percentile_selects_its_method_too(tmp_path):
    (tmp_path / "r.toml").write_text("percentile = 99.999")
    assert make_recipe(percentile=99.999).method == make_recipe(tmp_path / "r.toml").method == "percentile"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r'calib = "data\train"', r'`calib` of .*r\.toml is "data\\train", where TOML reads \\t as'),
        (r'plugin = ["a.so", "libs\new.so"]', r"`plugin` of .* reads \\n as"),
        ("[[overrides]]\n" + r'calibrator = "my\rules.py:A"', r"`calibrator` of .* reads \\r as"),
        ("\n" + r'calib = "C:\Users\me"', "not valid TOML.*line 2"),
        (r'calib = "data\"', "not valid TOML"),
    ],
)
def test_a_backslash_in_double_quotes_is_named_as_the_cause(tmp_path, text, words):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=f"{words}.*backslash.*single quotes"):
        make_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"'data\train'", r"data\train"),
        (r'"data\\train"', r"data\train"),
        (r'"caf\u00e9"', "café"),
        ('"""\na\nb"""', "a\nb"),
    ],
)
def test_plain_toml_keeps_its_meaning(tmp_path, written, meant):
    (tmp_path / "r.toml").write_text(f"a = {written}")
    assert read_toml(tmp_path / "r.toml") == {"a": meant}


@pytest.mark.parametrize("name", ["out", "calib", "val", "plan", "plugin", "baseline", "calibrator", "metric", "gpu"])
def test_an_empty_path_is_refused(tmp_path, name):
    (tmp_path / "r.toml").write_text(f'{name} = ""')
    for options in ({name: ""}, {name: " "}, {"config": tmp_path / "r.toml"}):
        with pytest.raises(InputError, match=f"{name}.* is empty"):
            make_recipe(**options)
