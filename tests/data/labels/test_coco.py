import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.samples import Instance
from tests.datasets import HEIGHT, NAMES, WIDTH, opened, samples_of, save_image, save_text

RLE = {"size": [HEIGHT, WIDTH], "counts": [10, 5, 785]}
POLYGON = [[1, 2, 11, 2, 11, 7]]


def document():
    return {
        "images": [{"id": key, "file_name": f"{key}.png", "width": WIDTH, "height": HEIGHT} for key in (9, 4)],
        "categories": [{"id": 17, "name": "dog"}, {"id": 90, "name": "bird"}, {"id": 3, "name": "cat"}],
        "annotations": [
            {"id": 1, "image_id": 4, "category_id": 90, "bbox": [1, 2, 10, 5], "area": 25, "segmentation": POLYGON},
            {"id": 2, "image_id": 4, "category_id": 3, "bbox": [0, 0, 4, 4], "iscrowd": 1, "segmentation": RLE},
            {"id": 3, "image_id": 4, "category_id": 17, "bbox": [0, 0, 2, 2], "keypoints": [1, 1, 2]},
        ],
    }


def written(root, content, place="labels.json", folder="."):
    for key in (4, 9):
        save_image(root / folder / f"{key}.png", key)
    return save_text(root / place, json.dumps(content))


def test_sparse_ids_crowds_masks_keypoints_and_background(tmp_path):
    source = opened(written(tmp_path, document()))
    labelled, background = samples_of(source)
    assert labelled.instances == (
        Instance(2, (1, 2, 10, 5), 25, segmentation=POLYGON),
        Instance(0, (0, 0, 4, 4), 16, True, RLE),
        Instance(1, (0, 0, 2, 2), 4, keypoints=(1, 1, 2)),
    )
    assert (background.instances, source.class_names, source.labelled) == ((), NAMES, True)


@pytest.mark.parametrize(
    ("place", "folder"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/instances_default.json", "images"),
        ("valid/_annotations.coco.json", "valid"),
        ("labels.json", "data"),
        ("val.json", "val/images"),
    ],
)
def test_the_image_folder_is_found(tmp_path, place, folder):
    source = opened(written(tmp_path, document(), place, folder))
    assert samples_of(source)[0].image == tmp_path / folder / "4.png"


def test_splits_with_the_same_file_names_are_told_apart(tmp_path):
    written(tmp_path, document(), "annotations/x.json", "images/train")
    path = written(tmp_path, document(), "annotations/instances_val.json", "images/val")
    assert samples_of(opened(path))[0].image.parent.name == "val"
    with pytest.raises(InputError, match=r"Both .* --images"):
        opened(tmp_path / "annotations/x.json")


def test_images_elsewhere_need_the_option(tmp_path):
    path = written(tmp_path, document(), "a/b/c.json", "far/away")
    with pytest.raises(InputError, match=r"Cannot find 4\.png.*--images"):
        opened(path)
    assert len(samples_of(opened(path, images=tmp_path / "far/away"))) == 2


def as_text_ids(content):
    for annotation in content["annotations"]:
        annotation.update(image_id=str(annotation["image_id"]), category_id=float(annotation["category_id"]))


def with_roboflow_parent(content):
    for category in content["categories"]:
        category["supercategory"] = "pets"
    content["categories"].append({"id": 0, "name": "pets", "supercategory": "none"})


def with_ids_in_another_order(content):
    content["categories"][2]["id"] = content["annotations"][1]["category_id"] = 100


@pytest.mark.parametrize(
    "change",
    [
        as_text_ids,
        with_roboflow_parent,
        with_ids_in_another_order,
        lambda content: content["categories"].append({"id": 0, "name": "__background__"}),
        lambda content: content["categories"].append({"id": 12, "name": "street sign"}),
        lambda content: content["images"].reverse(),
        lambda content: content["annotations"][1].update(segmentation={"size": [20.0, "40"], "counts": [10.0, 5, 785]}),
        lambda content: content["images"][0].update(file_name=".\\9.png", width=None),
        lambda content: [image.update(file_name="C:\\data\\" + image["file_name"]) for image in content["images"]],
        lambda content: content["annotations"][0].pop("bbox"),
        lambda content: content["annotations"][0].update(segmentation=POLYGON[0], iscrowd=False),
    ],
)
def test_other_tools_spellings_give_the_same_data(tmp_path, change):
    clean, content = opened(written(tmp_path, document())).fingerprint(), document()
    change(content)
    assert opened(written(tmp_path, content)).fingerprint() == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["categories"].pop(), "category 3 is not among"),
        (lambda content: content["annotations"].clear(), "no annotations"),
        (lambda content: content["images"].clear(), "no images"),
        (lambda content: content["images"][0].update(id=4), "same id"),
        (lambda content: content["images"][1].update(id=5), "No annotation"),
        (lambda content: content["images"][0].update(width=HEIGHT, height=WIDTH), "9.png is 40x20.*EXIF"),
        (lambda content: content["annotations"][1].update(category_id=8), "annotation 2: category 8"),
        (lambda content: content["annotations"][1].update(bbox=[1, 2, 3]), "annotation 2: bbox"),
        (lambda content: content["annotations"][1].update(bbox=[1, 2, 3, float("nan")]), "finite"),
        (lambda content: content["annotations"][1].update(segmentation={**RLE, "counts": [3]}), "add up to 20x40"),
        (lambda content: content.pop("categories"), "'categories' is missing"),
        (lambda content: content.pop("images"), "neither a COCO"),
    ],
)
def test_mistakes_are_named(tmp_path, change, message):
    change(content := document())
    with pytest.raises(InputError, match=message):
        list(opened(written(tmp_path, content)))


def test_an_image_list_is_unlabelled(tmp_path):
    assert not opened(written(tmp_path, {"images": document()["images"]})).labelled


JUNK = st.sampled_from([None, "", "x", -1, 1e400, [], [[]], [None], {}, {"a": 1}, True, [1, "2", 3, 4]])


@settings(max_examples=120)
@given(st.sampled_from(["images", "categories", "annotations"]), st.integers(0, 7), JUNK)
def test_any_damaged_field_is_read_or_refused_cleanly(tmp_path, table, position, junk):
    content = document()
    row = content[table][0]
    row[list(row)[position % len(row)]] = junk
    try:
        source = opened(written(tmp_path, content))
        assert len(samples_of(source)) == 2 and source.fingerprint()
    except InputError as error:
        assert str(tmp_path) in str(error)
