from pathlib import Path

import pytest

from pipeline.data.model.classes import Classes
from tests.datasets import classifier, opened, save_image, save_text


@pytest.mark.parametrize(
    ("ours", "theirs", "warns"),
    [
        (("круг", "крест"), ("êðåñò", "êðóã"), True),
        (("cat", "motorcycle"), ("cat", "motorbike"), True),
        (("1", "0"), ("0", "1"), True),
        (("Hot_dog", "café"), ("hot dog", "cafe\u0301"), False),
        (("cat", "dog"), ("0", "1"), False),
    ],
)
def test_names_that_differ_are_never_paired_in_silence(caplog, ours, theirs, warns):
    assert Classes("model.onnx", 2, ours).index_of(theirs, Path("data.yaml")) == [0, 1]
    assert ("paired by position" in caplog.text) == warns


@pytest.mark.parametrize("listed", [False, True])
def test_nor_are_class_folders_or_a_list_found_near_them(tmp_path, caplog, listed):
    for seed, name in enumerate("xyz"):
        save_image(tmp_path / name / "0.png", seed)
    if listed:
        save_text(tmp_path / "classes.txt", "x\ny\nz")
    opened(tmp_path, classifier(names="['a', 'b', 'c']"), preprocess="unit")
    assert "'x' counts as 'a'" in caplog.text
