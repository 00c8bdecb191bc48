"""Data sets as labelling tools save them, with no data.yaml."""

import numpy as np
import pytest
from PIL import Image

from pipeline import InputError
from tests.datasets import HEIGHT, WIDTH, classifier, detector, opened, passthrough, samples_of, save_image, save_text
from tests.graphs import Net


def save_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(np.indices((HEIGHT, WIDTH))[1] // 16)).save(path)
    return path


def pairs(folder, model=None, **options):
    source = opened(folder, model or passthrough(), preprocess="unit", **options)
    return [(sample.image, sample.target) for sample in samples_of(source)]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}_mask.png"),
        ("{}.png", "{}-Segmentation.png"),
        ("{}.jpg", "mask_{}.png"),
        ("{}.jpg", "{}_m.png"),
        ("{}.jpg", "{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("x_jpg.rf.{}0f.jpg", "x_jpg.rf.{}0f_mask.png"),
        ("{}.jpg", "masks/{}.png"),
        ("imgs/{}.jpg", "masks/{}_mask.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("VOCdevkit/VOC2012/JPEGImages/{}.jpg", "VOCdevkit/VOC2012/SegmentationClass/{}.png"),
    ],
)
def test_masks_are_labels_and_no_samples(tmp_path, image, mask):
    files = [(save_image(tmp_path / image.format(at), at), save_mask(tmp_path / mask.format(at))) for at in range(3)]
    assert pairs(tmp_path) == files
    for model in (passthrough(), classifier()):
        assert pairs(tmp_path, model, split="calib", labels=False) == [(image, None) for image, _ in files]


def test_a_data_yaml_and_roboflows_table_of_classes_go_with_masks_among_the_images(tmp_path):
    image, mask = save_image(tmp_path / "valid/a.jpg"), save_mask(tmp_path / "valid/a_mask.png")
    save_text(tmp_path / "valid/_classes.csv", "Pixel Value, Class\r\n0, background\r\n1, road\r\n2, car\r\n")
    assert pairs(save_text(tmp_path / "data.yaml", "val: valid")) == [(image, mask)]
    assert opened(tmp_path / "valid", passthrough(), preprocess="unit").class_names == ("background", "road", "car")
    save_image(tmp_path / "valid/b.jpg")
    with pytest.raises(InputError, match=r"b\.jpg has no mask"):
        pairs(tmp_path / "valid")


def test_photographs_and_drawings_that_are_only_named_alike_stay_samples(tmp_path):
    for name in ("bob.jpg", "bob_mask.png", "ann.jpg", "ann.png"):
        save_image(tmp_path / name)
    for name in ("page.png", "page_turned.png"):
        save_mask(tmp_path / name)
    assert [target for _, target in pairs(tmp_path)] == [None] * 6


def test_a_restorers_targets_may_lie_among_its_images(tmp_path):
    files = save_image(tmp_path / "a_noisy.png"), save_image(tmp_path / "a_clean.png")
    assert pairs(tmp_path) == [files]


def test_masks_that_the_model_cannot_use_are_named(tmp_path, caplog):
    save_image(tmp_path / "a.jpg"), save_mask(tmp_path / "a_mask.png")
    assert len(pairs(tmp_path, classifier())) == 1
    assert "a_mask.png went unread" in caplog.text


def xml(*objects, database="Unknown", size=(WIDTH, HEIGHT)):
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    rows = (
        f"<object><name> {name} </name><difficult>{hard}</difficult>{part}"
        f"<bndbox><ymax>15</ymax><xmax>{right}</xmax><xmin>4</xmin><ymin>5</ymin></bndbox></object>"
        for name, right, hard in objects
    )
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    body = f"<source><database>{database}</database></source>{sizes}{''.join(rows)}"
    return f'\ufeff<?xml version="1.0" encoding="utf-8"?>\r\n<annotation>{body}</annotation>'


def objects_of(source):
    return [[(each.class_index, each.box, each.crowd) for each in sample.instances] for sample in samples_of(source)]


def unnamed_detector():
    net = Net()
    return net.output(net.op("Reshape", net.input(shape=(1, 3, 32, 32)), net.ints([1, -1, 6]))).model()


@pytest.mark.parametrize(
    ("images", "labels", "given"),
    [
        (".", ".", "."),
        ("images", "annotations", "."),
        ("JPEGImages", "Annotations", "."),
        ("JPEGImages", "Annotations", "JPEGImages"),
        ("images/val", "annotations/val", "data.yaml"),
    ],
)
def test_voc_boxes_are_read_by_their_classes_names(tmp_path, images, labels, given):
    for name in "ab":
        save_image(tmp_path / images / f"{name}.jpg")
    save_text(tmp_path / labels / "a.xml", xml(("Bird", "20.5", 0), ("dog", 30, 1)))
    if given == "data.yaml":
        save_text(tmp_path / given, "val: images/val")
    assert objects_of(opened(tmp_path / given)) == [[(2, (4, 5, 16.5, 10), False), (1, (4, 5, 26, 10), True)], []]


def test_a_voc_root_has_its_own_splits_and_counts_pixels_from_1(tmp_path):
    for name in "abc":
        save_image(tmp_path / f"JPEGImages/{name}.jpg")
        save_text(tmp_path / f"Annotations/{name}.xml", xml(("cat", 20, 0), database="The VOC2007 Database"))
    masks = [save_mask(tmp_path / f"{kind}/c.png") for kind in ("SegmentationClass", "SegmentationObject")]
    for name, listed in (("Main/train", "a\r\nc\r\n"), ("Main/val", "b\n"), ("Segmentation/val", "c")):
        save_text(tmp_path / f"ImageSets/{name}.txt", listed)
    boxes = detector(task="detect")
    assert opened(tmp_path, boxes, "calib", labels=False, task="detect").sample_names() == ["a.jpg", "c.jpg"]
    assert objects_of(opened(tmp_path, boxes, task="detect")) == [[(0, (3, 4, 17, 11), False)]]
    assert pairs(tmp_path) == [(tmp_path / "JPEGImages/c.jpg", masks[0])]
    save_text(tmp_path / "ImageSets/Segmentation/val.txt", "c\nd")
    with pytest.raises(InputError, match=r"val\.txt lists 'd'"):
        pairs(tmp_path)


def test_voc_classes_need_an_order_unless_there_is_one(tmp_path):
    save_image(tmp_path / "a.jpg")
    save_text(tmp_path / "a.xml", xml(("owl", 20, 0)))
    assert opened(tmp_path, unnamed_detector(), preprocess="unit").class_names == ("owl",)
    save_text(tmp_path / "a.xml", xml(("owl", 20, 0), ("bat", 30, 0)))
    with pytest.raises(InputError, match=r"bat.*owl.*--classes"):
        opened(tmp_path, unnamed_detector(), preprocess="unit")
    save_text(tmp_path / "classes.txt", "owl\nbat")
    assert [each[0] for each in objects_of(opened(tmp_path, unnamed_detector(), preprocess="unit"))[0]] == [0, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (xml(("owl", 20, 0)), "class 'owl'"),
        (xml(("cat", "wide", 0)), "'wide' for <bndbox/xmax>"),
        (xml(("cat", 2, 0)), "ends before it starts"),
        (xml(("cat", 20, 0))[:-5], "not valid XML"),
        (xml(("cat", 20, 0), size=(80, 40)), "labels are for 80x40"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, content, words):
    save_image(tmp_path / "a.jpg")
    save_text(tmp_path / "a.xml", content)
    with pytest.raises(InputError, match=rf"a\.(xml|jpg).*{words}"):
        samples_of(opened(tmp_path))


@pytest.mark.parametrize("names", ["classes.txt", "obj.names"])
@pytest.mark.parametrize("pattern", ["{kind}/{split}", "{split}/{kind}"])
def test_a_yolo_folder_with_a_class_list_is_read_as_its_data_yaml_would_be(tmp_path, pattern, names):
    for split, index in (("train", 0), ("val", 1), ("test", 0)):
        save_image(tmp_path / pattern.format(kind="images", split=split) / f"{split}.png")
        save_text(tmp_path / pattern.format(kind="labels", split=split) / f"{split}.txt", f"{index} 0.5 0.5 0.5 0.5")
    save_text(tmp_path / names, "owl\r\nbat\r\n")
    for given in (".", pattern.format(kind="images", split="val")):
        source = opened(tmp_path / given, unnamed_detector(), preprocess="unit")
        assert (source.class_names, objects_of(source)) == (("owl", "bat"), [[(1, (10, 5, 20, 10), False)]])
    (sample,) = samples_of(opened(tmp_path, unnamed_detector(), "calib", labels=False, preprocess="unit"))
    assert sample.image.name == "train.png"


def test_box_labels_beside_a_classifier_are_named(tmp_path, caplog):
    save_image(tmp_path / "images/a.png")
    save_text(tmp_path / "labels/a.txt", "0 0.5 0.5 0.5 0.5")
    assert not opened(save_text(tmp_path / "data.yaml", "val: images"), classifier(), preprocess="unit").labelled
    assert "a.txt went unread" in caplog.text
