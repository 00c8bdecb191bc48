"""Decoding, recognizing and scoring CTC outputs."""

import json

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.options import TaskHints
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Sample
from pipeline.data.model.charset import read_charset
from pipeline.tasks.ctc import Ctc, Spelling
from pipeline.tasks.stored_task import task_as_json, task_from_json
from tests.graphs import Net
from tests.readers import LETTERS, line_reader
from tests.scenes import task_of
from tests.views import HINTS, view

SYMBOLS = "-abc "
TASK = Ctc(output="y", scale="probabilities", tokens=("", *SYMBOLS[1:]))
SPEECH = Ctc(output="y", scale="probabilities", tokens=TASK.tokens, speech=True)


def frames(path):
    return np.eye(len(SYMBOLS))[[SYMBOLS.index(each) for each in path]]


def read(table, task=TASK):
    return task.predict({"y": (frames(table) if isinstance(table, str) else table)[None]}, {})


def test_runs_are_written_once_and_a_blank_parts_them():
    assert read("-aa-ab--  c ")[0].text == "aab c"
    assert read("a - b", SPEECH)[0].text == "a b"
    assert read("---")[0][:2] == ("", 0)


@pytest.mark.parametrize(
    ("task", "name", "right"), [(TASK, "100-CER", [7 / 8, 5 / 8]), (SPEECH, "100-WER", [2 / 3, 0])]
)
def test_errors_are_summed_over_all_samples(task, name, right):
    labels = [Sample("", transcript=text) for text in ("abc ab", "CC")]
    sides = [[read(path, task) for path in paths] for paths in (("abc ab--", "c"), ("ac abb-b", "c"))]
    grades = [list(map(task.grade, side, labels)) for side in sides]
    metrics = task.score(*grades, list(map(task.agree, *sides))).metrics
    assert metrics.names[0] == name
    assert metrics.at(np.ones(2)) == pytest.approx(100 * np.column_stack([right, [0.5, 0]]))


def test_a_label_is_not_held_to_what_the_model_cannot_write():
    assert Spelling.of("AB '", True).units("Don’t — it's 'well-known'.") == ["don't", "it's", "well", "known"]
    assert Spelling.of("AB ", True).units("用GPU 吧") == ["用", "gpu", "吧"]
    assert Spelling.of("aA ", False).units(" A,  e\u0301") == list("A, é")
    assert Spelling.of("ab", False).units("A b") == list("ab")


def test_the_estimate_ignores_timing_and_weighs_near_ties():
    sure = read("-a--b--c--")
    assert TASK.agree(sure, sure).expected == 0
    assert TASK.agree(sure, read("-a---b-c--")).expected < 0.02
    assert TASK.agree(sure, read("-a--a--c--")).expected >= 1
    assert TASK.agree(sure, read("-a-----c--")).expected >= 1
    assert TASK.agree(read("-ab-"), read("-ba-")).expected == 2  # the same characters, in another order
    before, after = (read(share * frames("-a-") + (1 - share) * frames("-b-")) for share in (0.52, 0.48))
    tie = TASK.agree(before, after)
    assert tie.edits == 1 and tie.expected == pytest.approx(0.52 - 0.48)


def test_a_doubtful_change_costs_fewer_words_than_characters():
    before, after = (read(share * frames("-a-") + (1 - share) * frames("---")) for share in (0.9, 0.6))
    assert SPEECH.agree(before, after).expected == pytest.approx(TASK.agree(before, after).expected / 2) != 0
    assert SPEECH.agree(read("ab c"), read("a- c")).expected == 1


def test_the_estimate_follows_the_loss_that_labels_show():
    """The float model is calibrated here: each label is drawn from its probabilities."""
    rng = np.random.default_rng(0)
    task = Ctc(output="y", scale="logits", tokens=TASK.tokens)
    grades, agreements = ([], []), []
    for _ in range(600):
        logits = np.where(frames("-" * 41) > 0, 0.0, -30)
        logits[1::2, :4] = np.array([-30, 0, 0, 0]) + rng.normal(0, 5, (20, 4))
        label = "".join(SYMBOLS[at] for at in (logits + rng.gumbel(size=logits.shape))[1::2].argmax(axis=1))
        sides = [read(side, task) for side in (logits, logits + rng.normal(0, 0.8, logits.shape))]
        agreements.append(task.agree(*sides))
        for graded, side in zip(grades, sides, strict=True):
            graded.append(task.grade(side, Sample("", transcript=label)))
    scoring, weights = task.score(*grades, agreements), np.ones(600)
    shown, expected = (-np.diff(each.at(weights)[:, 0])[0] for each in (scoring.metrics, *scoring.expected))
    changed = 100 - task.estimate(agreements).metrics.at(weights)[1, 1]
    assert expected == pytest.approx(shown, rel=0.3) and changed > 2.5 * shown
    assert 30 < scoring.chance < 60  # three letters agree often by luck


def test_a_model_that_writes_nothing_has_no_estimate():
    assert TASK.estimate([TASK.agree(read("--"), read("a-"))]) is None


@pytest.mark.parametrize(
    ("name", "content", "width", "tokens"),
    [
        ("d.txt", "a\nb\n", 4, ("", "a", "b", " ")),
        ("d.txt", "\ufeffa\r\n \r\n|\r\n\r\n", 4, ("", "a", " ", "|")),
        ("d.txt", "abc", 4, ("", "a", "b", "c")),
        ("d.txt", "▁a\nb\n<blk>\n", 3, (" a", "b", "")),
        ("d.txt", "<unk>\n▁a\n|\n▁\n", 5, ("", "", " a", "|", " ")),
        ("d.txt", "a\n▁\n", 3, ("", "a", "▁")),
        ("d.txt", "a \nb \n", 3, ("", "a", "b")),
        ("d.txt", "a\nb\n", 2, None),
        ("v.json", json.dumps({"[PAD]": 3, "|": 1, "a": 0, "[UNK]": 2}), 6, ("a", " ", "", "", "", "")),
        ("v.json", json.dumps({"<pad>": 0, "a": 1}), 9, None),
    ],
)
def test_character_lists(name, content, width, tokens, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_charset(tmp_path / name).tokens(width) == tokens


@pytest.mark.parametrize(("name", "content"), [("d.txt", "\n"), ("v.json", '{"a": 1}'), ("v.json", '{"model": {}}')])
def test_a_bad_character_list_is_named(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name):
        read_charset(tmp_path / name)


def recognized(net, hints=HINTS):
    model = net.model()
    return task_of(model, OnnxRunner(model).infer({"x": np.zeros((1, 3, 8, 80), np.float32)}), hints)


def test_only_a_character_list_that_fits_proves_the_task(tmp_path):
    task = recognized(line_reader())
    assert (task.name, task.tokens, task.speech) == ("ctc", ("", *LETTERS, " "), False)
    assert task_as_json(task_from_json(task_as_json(task), (), None)) == task_as_json(task)
    assert recognized(line_reader(time_first=True)).axes == "TNC"
    assert recognized(line_reader(listed=False)).name == "raw"
    assert recognized(line_reader(), view(TaskHints, task="raw")).name == "raw"
    other = line_reader()
    other.metadata = {"character": "Sherlock Holmes"}
    assert recognized(other).name == "raw"
    with pytest.raises(InputError, match="--charset FILE"):
        recognized(line_reader(listed=False), view(TaskHints, task="ctc"))
    (tmp_path / "d.txt").write_text("a\nb\n")
    with pytest.raises(InputError, match=r"2 entries of .*d.txt fit no output"):
        recognized(line_reader(), view(TaskHints, charset=tmp_path / "d.txt"))


def test_a_reader_that_declares_no_batch_axis(tmp_path):
    (tmp_path / "d.txt").write_text("a\nb\nc\n")
    net = Net()
    model = net.output(net.op("Squeeze", net.input("x", (1, 6, 4)), net.ints([0])), [6, 4]).model()
    outputs = {model.output_names[0]: 9 * np.eye(4, dtype=np.float32)[[0, 0, 1, 0, 3, 0]]}
    task = task_of(model, outputs, view(TaskHints, charset=tmp_path / "d.txt"))
    assert task.read(outputs, {})[0].text == "ac"


@pytest.mark.parametrize(("path", "text"), [([0, 0, 1, 0, 3, 0], "ac"), ([3, 3, 1, 3, 0, 3], "ba")])
def test_the_scores_show_which_end_is_the_blank(path, text, tmp_path):
    (tmp_path / "d.txt").write_text("a\nb\nc\n")
    net = Net()
    model = net.output(net.op("Identity", net.input("x", (1, 4, 6)))).model()
    outputs = {"identity0_out": 9 * np.eye(4, dtype=np.float32)[path].T[None]}
    task = task_of(model, outputs, view(TaskHints, charset=tmp_path / "d.txt"))
    assert (task.axes, task.scale, task.predict(outputs, {})[0].text) == ("NCT", "logits", text)
