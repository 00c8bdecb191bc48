import pytest

from pipeline.core.errors import InputError
from tests.datasets import classifier, opened, samples_of, save_image, save_text


def labels(tmp_path, folders, model=None, **options):
    for folder in folders:
        save_image(tmp_path / "set/val" / folder / "x.png")
    source = opened(tmp_path / "set/val", model or classifier(), preprocess="imagenet", **options)
    return [sample.class_index for sample in samples_of(source)] if source.labelled else None


def test_all_classes_count_in_sorted_order(tmp_path):
    assert labels(tmp_path, ["b", "a/nested", "c"]) == [0, 1, 2]


@pytest.mark.parametrize("place", ["set/val", "set", "."])
def test_a_class_list_beside_or_above_places_a_subset(tmp_path, place):
    save_text(
        tmp_path / place / "classes.txt", "\ufeffn03 great white shark\r\nn02 goldfish\r\nn01 tench, Tinca\r\n\r\n"
    )
    assert labels(tmp_path, ["n01", "n03"]) == [2, 0]


def test_the_option_wins_over_the_list_and_the_list_over_metadata(tmp_path):
    model = classifier(names={0: "sea lion", 1: "a", 2: "b"})
    assert labels(tmp_path, ["Sea_Lion", "a"], model) == [0, 1]
    save_text(tmp_path / "set/classes.txt", "b\nsea lion\na")
    assert labels(tmp_path, [], model) == [1, 2]
    assert labels(tmp_path, [], model, classes=save_text(tmp_path / "mine.txt", "a\nb\nsea lion")) == [2, 0]


def test_numbers_are_class_indices(tmp_path):
    assert labels(tmp_path, ["2", "11"], classifier(12)) == [11, 2]


@pytest.mark.parametrize(
    ("folders", "model", "listed", "message"),
    [
        (["a", "b"], classifier(), None, "2 folders, but the model has 3 classes.*--classes"),
        (["a", "b"], classifier(), "a\nb", "names 2 classes, but the model has 3.*--task embed"),
        (["a", "x"], classifier(), "a\nb\nc", "x is not a class of"),
        (["a", "b", "c", "."], classifier(), None, "outside the class folders"),
        (list(map(str, range(11))), classifier(11), None, "1, 2, 10"),
    ],
)
def test_folders_that_do_not_fit_fail_validation_but_calibrate(tmp_path, folders, model, listed, message):
    if listed:
        save_text(tmp_path / "set/classes.txt", listed)
    with pytest.raises(InputError, match=message):
        labels(tmp_path, folders, model)
    assert labels(tmp_path, [], model, split="calib") is None
    assert labels(tmp_path, [], model, task="embed") is None


@pytest.mark.parametrize("folder", [".", "images"])
def test_one_folder_of_images_is_unlabelled(tmp_path, folder):
    assert labels(tmp_path, [folder]) is None
