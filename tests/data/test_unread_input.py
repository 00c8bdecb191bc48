"""Labels, columns and options are used or refused, and never dropped in silence."""

import json
import unicodedata

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import InputError, quantize
from pipeline.core.graph.model_file import load_model
from pipeline.stages.given import recipe_with_data
from tests.data.labels.test_coco import document, written
from tests.data.text.test_tables import WORDS, sentiment
from tests.datasets import classifier, detector, opened, passthrough, samples_of, save_image, save_text
from tests.graphs import small_cnn

BOX = "1 0.5 0.5 0.5 0.5"


def classes_of(source):
    return [[each.class_index for each in sample.instances] for sample in samples_of(source)]


@pytest.mark.parametrize(("images", "labels"), [(".", "."), ("images", "labels")])
def test_yolo_labels_inside_the_given_folder_are_used(tmp_path, images, labels):
    for name in "ab":
        save_image(tmp_path / images / f"{name}.png")
    save_text(tmp_path / labels / "a.txt", BOX)
    assert classes_of(opened(tmp_path)) == [[1], []]
    save_text(tmp_path / labels / "classes.txt", "dog\ncat\nbird")
    assert classes_of(opened(tmp_path)) == [[0], []]
    assert not opened(tmp_path, task="raw").labelled


def test_a_coco_file_inside_the_given_folder_is_used(tmp_path):
    written(tmp_path, document(), "_annotations.coco.json")
    assert classes_of(opened(tmp_path)) == [[2, 0, 1], []]
    save_image(tmp_path / "unlisted.png")
    with pytest.raises(InputError, match="not for just its images"):
        opened(tmp_path)
    written(tmp_path, document(), "other.json")
    with pytest.raises(InputError, match=r"other\.json hold labels. Give one of them"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["images/a.xml", "images/a.json", "images/a.txt", "images/all.csv", "labels/a.txt"])
def test_labels_that_cannot_be_read_or_lie_elsewhere_are_named(tmp_path, caplog, name):
    save_image(tmp_path / "images/a.png")
    save_text(tmp_path / name, BOX if name.startswith("labels") else "<cat/>")
    assert not opened(tmp_path / "images").labelled
    assert str(tmp_path / name) in caplog.text


@pytest.mark.parametrize("name", ["café.png.txt", "CAFÉ.TXT", unicodedata.normalize("NFD", "café.txt")])
def test_a_label_file_is_found_however_its_name_is_spelt(tmp_path, name):
    save_image(tmp_path / "images/café.png")
    save_text(tmp_path / "labels" / name, BOX)
    assert classes_of(opened(save_text(tmp_path / "data.yaml", "val: images"))) == [[1]]


def test_labels_that_miss_their_images_are_refused(tmp_path):
    data = save_text(tmp_path / "data.yaml", "val: images")
    for at in range(4):
        save_image(tmp_path / f"images/{at}.png")
    save_text(tmp_path / "labels/0.txt", BOX)
    assert classes_of(opened(data)) == [[1], [], [], []]
    for at in (1, 2):
        save_text(tmp_path / f"labels/frame_{at}.txt", BOX)
    with pytest.raises(InputError, match=r"2 images that it lacks, such as frame_.\.txt, and none for 3 of its 4"):
        opened(data)

    coco = document()
    coco["images"].append({"id": 5, "file_name": "4.png"})
    coco["annotations"][0]["image_id"], coco["annotations"][1]["image_id"] = "009", "005"
    with pytest.raises(InputError, match="such as id 009"):
        opened(written(tmp_path, coco))


def test_masks_of_other_names_are_refused_and_the_given_ones_are_used(tmp_path):
    image, model = save_image(tmp_path / "images/a.png"), passthrough()
    save_image(tmp_path / "masks/truth_a.png")
    with pytest.raises(InputError, match=r"it has truth_a\.png for a\.png"):
        opened(image.parent, model, preprocess="unit")
    mask = save_image(tmp_path / "mine/a.png")
    for data in (image, image.parent, save_text(tmp_path / "data.yaml", "val: images\nmasks_dir: masks")):
        assert samples_of(opened(data, model, preprocess="unit", targets=mask.parent))[0].target == mask
    with pytest.raises(InputError, match="--task detect cannot use"):
        opened(image.parent, targets=mask.parent, task="detect")


@pytest.mark.parametrize("key", ["y", "target", "Labels", "class"])
def test_class_indices_are_found_under_the_usual_names(tmp_path, key):
    x = np.zeros((2, 3, 32, 32), np.float32)
    np.savez(tmp_path / "a.npz", x=x, **{key: [2, 1]})
    assert [sample.class_index for sample in samples_of(opened(tmp_path / "a.npz", classifier()))] == [2, 1]
    np.savez(tmp_path / "a.npz", x=x, y=np.ones((2, 3)))  # a saved output
    assert not opened(tmp_path / "a.npz", classifier()).labelled


def test_array_labels_that_the_model_cannot_use_are_refused_until_its_task_is_given(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 4, 5), np.float32), labels=[0, 1])
    with pytest.raises(InputError, match=r"has labels.*--task"):
        opened(tmp_path / "a.npz", passthrough((1, 4, 5)))
    assert not opened(tmp_path / "a.npz", passthrough((1, 4, 5)), task="raw").labelled


def test_class_names_are_used_without_labels(tmp_path):
    image, names = save_image(tmp_path / "a.png"), save_text(tmp_path / "names", "x\ny\nz")
    assert opened(image, classes=names).class_names == ("x", "y", "z")
    with pytest.raises(InputError, match="names 3 classes"):
        opened(image, detector(("a", "b")), classes=names)


@pytest.fixture
def table(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = load_model(sentiment(tmp_path / "m.onnx"))

    def read(name, content, **options):
        source = opened(save_text(tmp_path / name, content), model, tokenizer=tmp_path / "tokenizer.json", **options)
        return [(sample.text, sample.class_index) for sample in samples_of(source)]

    return read


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.csv", "title,body\na,b\n", {}, "'title' .* holds text too"),
        ("a.csv", "text,reply\na,a b c d\n", {}, "'reply' .* holds text too"),
        ("a.csv", "text,回复\na,这部电影非常好看\n", {}, "'回复' .* holds text too"),
        ("a.jsonl", json.dumps({"text": "a", "document": "b"}), {}, "'document' .* holds text too"),
        ("a.jsonl", json.dumps({"text": ["a", "b"]}), {}, "line 1 has a list"),
        ("a.jsonl", json.dumps({"text": "a \ud83d"}), {}, "line 1 escapes half"),
        ("a.csv", "text,polarity\na,0\nb,1\nc,1\n", {}, "Give --label-column 'polarity'"),
        ("a.csv", "a,0\nb,1\nc,1\n", {"text_column": ("1",)}, "Give --label-column '2'"),
        ("a.csv", "text,y\na,\n", {"label_column": "y"}, "'y' .* holds no labels"),
        ("a.csv", "a,1\n", {"text_column": ("1",), "label_column": "3"}, "line 1 has no column 3"),
        ("a.csv", "1,a\n0,b, c\n", {"text_column": ("2",), "label_column": "1"}, "line 2 has more cells"),
        ("a.txt", "a b\t1\nc\t0\n", {}, "Cannot tell the columns"),
    ],
)
def test_a_column_that_would_be_dropped_is_named(table, name, content, options, words):
    with pytest.raises(InputError, match=words):
        table(name, content, **options)


def test_columns_that_are_plainly_read_or_plainly_not_need_no_option(table):
    header = "id,author,date,text\n"
    rows = "".join(f"{at},Ann Lee,Mon Apr 06 22:19:45 PDT 2009,a\n" for at in range(3))
    assert table("a.csv", header + rows) == [("a", None)] * 3
    assert table("a.csv", "text,text_pair\na,b\n") == [("a / b", None)]
    assert table("a.csv", "question,context\na,b\n", text_column=("question",)) == [("a", None)]
    assert table("a.txt", "text,label\na,1\n") == [("a", 1)]


FIRST, SECOND = "a b c a", "b c a b c"


@pytest.mark.parametrize(
    ("name", "top", "row", "options", "label"),
    [
        ("a.csv", "question,context\n", f"{FIRST},{SECOND}", {}, None),
        ("a.csv", "id,Document,Query,label\n", f"7,{SECOND},{FIRST},1", {}, 1),
        ("a.tsv", "sentence_A\tsentence_B\n", f"{FIRST}\t{SECOND}", {}, None),
        ("a.csv", "source;target\n", f"{FIRST};{SECOND}", {}, None),
        ("a.csv", "claim,evidence,label\n", f"{FIRST},{SECOND},0", {}, 0),
        ("a.csv", "Claims of the last year,,\nclaim,evidence,label\n", f"{FIRST},{SECOND},0", {}, 0),
        ("a.tsv", "", f"{FIRST}\t{SECOND}", {}, None),
        ("a.txt", "", f"{FIRST}\t{SECOND}", {}, None),
        ("a.csv", "", f"1,{FIRST},{SECOND}", {"label_column": "1"}, 1),
        ("a.jsonl", "", json.dumps({"document": SECOND, "query": FIRST}), {}, None),
    ],
)
def test_two_columns_of_text_are_a_pair(table, name, top, row, options, label):
    assert table(name, top + f"{row}\n" * 3, **options) == [(f"{FIRST} / {SECOND}", label)] * 3


@pytest.mark.parametrize(
    ("data", "option"),
    [
        *(("a.npz", "preprocess"), ("loader.py:feeds", "mean"), ("a.csv", "size"), ("arrays", "std")),
        *(("data.yaml", "images"), ("data.yaml", "tokenizer"), ("images", "label_column"), ("a.npy", "targets")),
    ],
)
def test_an_option_that_no_data_reads_is_refused(tmp_path, data, option):
    save_image(tmp_path / "images/a.png")
    save_text(tmp_path / "arrays/a.npy", "")
    with pytest.raises(InputError, match=f"--{option.replace('_', '-')} does not apply to"):
        recipe_with_data("out", {"val": tmp_path / data, option: "unit"})


def test_preprocessing_is_refused_for_arrays_in_memory_unless_other_data_reads_it(tmp_path):
    options = {"calib": np.zeros((4, 3, 8, 8), np.uint8), "preprocess": "imagenet"}
    with pytest.raises(InputError, match="--preprocess does not apply to <calib in memory>"):
        quantize(small_cnn().save(tmp_path / "m.onnx"), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    assert recipe_with_data("out", {**options, "val": [save_image(tmp_path / "a.png")]})[1].preprocess == "imagenet"


def test_a_detectors_preset_is_taken_with_arrays_only_if_they_are_prepared(tmp_path):
    options = {"preprocess": "yolo"}
    np.save(path := tmp_path / "a.npy", np.ones((2, 3, 32, 32)))
    assert recipe_with_data("out", {"calib": path, **options}) and len(opened(path, **options)) == 2
    np.save(path, np.full((2, 3, 32, 32), 255, np.uint8))
    with pytest.raises(InputError, match="spans 255 to 255, and --preprocess yolo gives 0 to 1"):
        opened(path, **options)


def test_an_option_that_the_command_would_pass_over_is_named(tmp_path, caplog):
    with pytest.raises(InputError, match=r"typo\.npz does not exist"):
        recipe_with_data("out", {"calib": "typo.npz"}, "verify")
    assert recipe_with_data("out", {"config": save_text(tmp_path / "r.toml", "calib = 'away.npz'")}, "verify")
    with pytest.raises(InputError, match="read only for --val"):
        recipe_with_data("out", {"calib": "data.yaml", "targets": "masks"}, "run")
    recipe_with_data("out", {"float": "fp16", "tf32": True}, "build")
    assert caplog.messages == ["`float` is no option of build, and has no effect there."]
