import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.labels.data_yaml import read_yaml
from tests.datasets import NAMES, classifier, detector, opened, passthrough, samples_of, save_image, save_text

LISTED = "names: [cat, dog, bird]\n"
CLEAN = "train: train/images\nval: valid/images\n" + LISTED


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "datasets" / "my pets"
    save_image(root / "train/images/t.png", 9)
    for index, name in enumerate(("a.png", "b.v2.png", "more/c.png")):
        save_image(root / "valid/images" / name, index)
    save_text(root / "valid/labels/a.txt", "1 0.5 0.5 0.5 0.5\n")
    save_text(root / "valid/labels/b.v2.txt", "2 0.25 0.25 0.1 0.2\n")
    save_text(
        root / "val.txt", "./valid/images/more/c.png\r\n\r\nvalid\\images\\a.png\r\n" + f"{root}/valid/images/b.v2.png"
    )
    save_text(root / "pets.names", "cat\ndog\nbird\n")
    return root


def test_splits_labels_and_background(root):
    path = save_text(root / "data.yaml", CLEAN)
    source = opened(path)
    first, second, background = samples_of(source)
    assert (source.labelled, source.class_names) == (True, NAMES)
    assert [(held.class_index, held.box, held.area) for held in first.instances] == [(1, (10, 5, 20, 10), 200)]
    assert (second.instances[0].class_index, background.instances) == (2, ())
    calib = opened(path, split="calib")
    assert (calib.sample_names(), calib.labelled) == (["t.png"], False)


@pytest.mark.parametrize(
    ("place", "text"),
    [
        (
            "datasets/my pets/d.yaml",
            "val: ../valid/images\nnc: 3\nnames: ['cat', 'dog', 'bird']\nroboflow: {version: 1}",
        ),
        ("datasets/my pets/d.yml", "path: .\nvalid: valid\ntest:\nnames:\n  2: bird\n  0: cat\n  1: dog\n"),
        ("datasets/my pets/d.yaml", "path: /content/gone\nval: valid/images\n" + LISTED),
        ("datasets/my pets/d.yaml", "path:  # here\nval: val.txt\nnames: pets.names"),
        ("datasets/my pets/d.yaml", "val: [valid/images/more, valid/images]\nnc: 3\n" + LISTED),
        ("datasets/my pets/d.yaml", "\ufeffval: valid\\images\r\nnames:\r\n\t- cat\r\n\t- dog\r\n\t- bird\r\n"),
        ("datasets/my pets/d.yaml", "val:\xa0valid/images\n"),
        ("other/d.yaml", "path: {root}\nval: valid/images\n" + LISTED),
        ("other/d.yaml", "val: {root}/valid/images\n" + LISTED),
        ("other/d.yaml", "path: ../datasets/my pets\nval: valid/images\n" + LISTED),
        ("yolov5/data/d.yaml", "path: ../datasets/my pets\nval: valid/images\n" + LISTED),
        ("d.yaml", "path: my pets\nval: valid/images\n" + LISTED),
    ],
)
def test_every_spelling_gives_the_same_data(tmp_path, root, place, text):
    clean = opened(save_text(root / "data.yaml", CLEAN))
    assert opened(save_text(tmp_path / place, text.replace("{root}", str(root)))).fingerprint() == clean.fingerprint()


def test_nothing_in_the_file_is_run(root):
    marker = root / "ran"
    text = f"{CLEAN}download: |\n  open({str(marker)!r}, 'w')\nx: !!python/object/apply:os.mkdir ['{marker}']\n"
    assert len(opened(save_text(root / "data.yaml", text))) == 3
    assert not marker.exists()


def test_names_that_yaml_would_convert_stay_text(root):
    path = save_text(root / "data.yaml", "val: valid/images\nnames: [no, 010, 1.50]")
    assert opened(path, detector(("no", "010", "1.50"))).class_names == ("no", "010", "1.50")


def test_classes_in_another_order_are_matched_by_name(root):
    source = opened(save_text(root / "data.yaml", "val: valid/images\nnames: [Bird, cat, dog]"))
    assert [sample.instances[0].class_index for sample in samples_of(source)[:2]] == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val: valid/images\nnames: [cat, dog, bird, fish]", "4 classes, but the model has 3"),
        ("val: valid/images\nnc: 4", "4 classes, but the model has 3"),
        ("val: valid/images\nnames: [dog, cat, fish]", "'dog' is number 0.*--classes"),
        ("val: valid/images\nnc: 2\n" + LISTED, "nc: 2` and 3 names"),
        ("val: valid/images\nnames: {1: cat, 2: dog, 3: bird}", "count from 0"),
        ("val: valid/images\nkpt_shape: 17\n" + LISTED, "kpt_shape"),
        ("val: train/images\n" + LISTED, "none of the 1 images.*label file"),
        ("train: train/images\n" + LISTED, "needs `val`"),
        ("val: nowhere\ndownload: x.zip", "nowhere does not exist. Nothing is downloaded"),
        ("val: valid/labels", "leads to no images"),
        ("- a\n- b", "not a data set description"),
        ('val: "C:\\Users\\me"', "not valid YAML"),
        ("val: " + "[" * 40 + "]" * 40, "deeper than 32"),
        pytest.param("#" * (5 << 20), "over 4 MB", id="large"),
    ],
)
def test_mistakes_are_named(root, text, message):
    with pytest.raises(InputError, match=message) as caught:
        opened(save_text(root / "data.yaml", text))
    assert "data.yaml" in str(caught.value)


def test_aliases_are_never_expanded(root):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(25))
    with pytest.raises(InputError, match="`names`"):
        opened(save_text(root / "data.yaml", f"a0: &a0 x\n{levels}val: valid/images\nnames: *a25"))


def test_a_listed_image_that_is_missing_is_named(root):
    (root / "valid/images/a.png").unlink()
    path = save_text(root / "data.yaml", "val: val.txt\n" + LISTED)
    with pytest.raises(InputError, match=r"a\.png: No such file"):
        opened(path).fingerprint()
    assert opened(path, skip_corrupt=True).skipped == ("a.png",)


def test_labels_are_not_read_unless_wanted(root):
    save_text(root / "valid/labels/a.txt", "broken")
    source = opened(save_text(root / "data.yaml", CLEAN), labels=False)
    assert not source.labelled and samples_of(source)[0].instances is None


def test_labels_beside_images_and_beside_links(root):
    (root / "flat").mkdir()
    (root / "flat/x.png").symlink_to(root / "valid/images/a.png")
    save_text(root / "flat/x.txt", "0 0.5 0.5 1 1")
    (sample,) = samples_of(opened(save_text(root / "data.yaml", "val: flat\n" + LISTED)))
    assert sample.instances[0].class_index == 0


def test_a_changed_label_changes_the_fingerprint_only(root):
    path = save_text(root / "data.yaml", CLEAN)
    before = opened(path)
    save_text(root / "valid/labels/a.txt", "0 0.5 0.5 0.5 0.5\n")
    assert opened(path).fingerprint() != before.fingerprint()
    assert opened(path).sample_hashes() == before.sample_hashes()


def test_keypoints_follow_kpt_shape_of_the_file_or_the_model(root):
    save_text(root / "valid/labels/a.txt", "0 0.5 0.5 1 1 0.5 0.5 2 0 0 0")
    for extra, model in (("kpt_shape: [2, 3]", detector()), ("", detector(kpt_shape=[2, 3]))):
        first = samples_of(opened(save_text(root / "data.yaml", CLEAN + extra), model))[0]
        assert first.instances[0].keypoints == (20, 10, 2, 0, 0, 0)
    with pytest.raises(InputError, match="2 keypoints, but the model has 17"):
        opened(save_text(root / "data.yaml", CLEAN + "kpt_shape: [2, 3]"), detector(kpt_shape=[17, 3]))


def test_a_classifier_takes_class_folders(tmp_path):
    for name in NAMES:
        save_image(tmp_path / "val" / name / "x.png")
    source = opened(save_text(tmp_path / "data.yaml", "val: val"), classifier(names=list(NAMES)), preprocess="unit")
    assert [sample.class_index for sample in samples_of(source)] == [2, 0, 1]


def test_the_folder_of_a_whole_data_set_is_not_mixed(root):
    save_text(root / "data.yaml", CLEAN)
    with pytest.raises(InputError, match=r"several splits.*data\.yaml"):
        opened(root)


VALUES = st.sampled_from(
    ["valid", "val.txt", "[]", "[a, [b]]", "{a: b}", "3", "-1", "~x", "*a", "'\\0'", "[2, 3]", "''"]
)


@given(
    st.dictionaries(
        st.sampled_from(["path", "val", "names", "nc", "kpt_shape"]), VALUES | st.text("ab:[{'\"&!", max_size=6)
    )
)
def test_any_file_opens_or_is_refused_cleanly(root, entries):
    text = "".join(f"{key}: {value}\n" for key, value in {"val": "valid", **entries}.items())
    with contextlib.suppress(InputError):
        assert len(opened(save_text(root / "data.yaml", text), passthrough(), preprocess="yolo")) == 3


@pytest.mark.parametrize("line", [r'val: "images\val"', r'val: ["a", "images\train"]', r'path: "C:\Users\me"'])
def test_a_backslash_in_double_quotes_is_named_as_the_cause(tmp_path, line):
    with pytest.raises(InputError, match=r"data\.yaml.*backslash.*single quotes"):
        read_yaml(save_text(tmp_path / "data.yaml", line))
