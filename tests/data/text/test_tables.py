import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline import InputError, run, verify_model
from pipeline.calibrators.observe import observe
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import DataOptions
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.core.recipe import Recipe
from pipeline.data.sources import open_source
from pipeline.data.text.tables import read_text_rows
from tests.graphs import Net
from tests.views import CPU, view

WORDS = ["[UNK]", "[CLS]", "[PAD]", "good", "bad", *"abcdefghijklmnopq"]
ROWS = [("good, café", "1"), ('"bad" a', "0")]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.csv", 'text,label\n"good, café",1\n"""bad"" a",0\n', "utf-8"),
        ("a.csv", 'sep=;\r\nLabel; Text \r\n1;good, café\r\n;\r\n0;"""bad"" a"\r\n', "utf-8"),
        ("a.csv", 'Reviews,,\n\nid,sentence,label\n7,"good, café",1\n8,"""bad"" a",0', "utf-8-sig"),
        ("a.tsv", 'text\tlabel\ngood, café \t1\n"bad" a\t0\n', "utf-8"),
        ("a.txt", 'text\tlabel\r\n"good, café"\t1\r\n"""bad"" a"\t0\r\n', "utf-8-sig"),
        ("a.txt", 'Reviews of 2024\n\ntext\tlabel\ngood, café\t1\n"bad" a\t0\n', "utf-8"),
        ("a.txt", 'Here it is:\n```csv\ntext,label\n"good, café",1\n"""bad"" a",0\n```\n', "utf-8"),
        ("a.tsv", '```\ntext\tlabel\ngood, café\t1\n"bad" a\t0\n```', "utf-8"),
        ("a.jsonl", "\n\n".join(json.dumps({"label": int(label), "text": text}) for text, label in ROWS), "utf-8"),
    ],
)
def test_a_table_gives_the_same_rows_however_it_was_saved(name, content, encoding, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert [(*row.texts, row.label) for row in read_text_rows(tmp_path / name, view(DataOptions))] == ROWS


def test_columns_are_given_by_name_or_number_and_pairs_are_found(tmp_path):

    assert rows_of(tmp_path, "y,words\n1,a\n", text_column=("words",), label_column="y") == [("a", "1")]
    assert rows_of(tmp_path, "1,a\n", text_column=("2",), label_column="1") == [("a", "1")]
    assert rows_of(tmp_path, "premise,hypothesis\na,b\n") == [("a", "b", None)]
    for content, message in (
        ("y,words\n1,a\n", "'y', 'words'.*--text-column"),
        ("text,label\na, b,1\n", "line 2 has more"),
    ):
        with pytest.raises(InputError, match=message):
            rows_of(tmp_path, content)


def test_a_title_above_a_table_without_a_header_is_no_sample(tmp_path, caplog):
    assert rows_of(tmp_path, "Reviews, all\ngood\t1\nbad\t0\n", text_column=("1",)) == [("good", None), ("bad", None)]
    assert "line 1 has no tab" in caplog.text


def test_a_fence_inside_a_text_stays(tmp_path):
    assert rows_of(tmp_path, 'text,label\n"see\n```\nx\n```\nabove",1\n') == [("see\n```\nx\n```\nabove", "1")]


def rows_of(tmp_path, content, **options):
    (tmp_path / "a.csv").write_text(content)
    return [(*row.texts, row.label) for row in read_text_rows(tmp_path / "a.csv", view(DataOptions, **options))]


@pytest.mark.parametrize("delimiter", ";|\t")
def test_commas_in_a_table_without_a_header_are_not_its_delimiter(tmp_path, delimiter):
    rows = [("slow, long, dull", "0"), ("it's good", "1"), ("fine, I think", "1")]
    content = "".join(delimiter.join(row) + "\n" for row in rows)
    for hint in ("", f"sep={delimiter}\n"):
        assert rows_of(tmp_path, hint + content, text_column=("1",), label_column="2") == rows


def test_a_huge_first_line_is_refused_cleanly(tmp_path):
    with pytest.raises(InputError, match="not a valid table"):
        rows_of(tmp_path, "a" * 200_000 + ",1\n")


@pytest.mark.parametrize(
    ("last", "is_sample"),
    [
        *((",Total,2", False), (",TOTAL:,", False), ("Total,,2", False), ("Grand total,3,", False)),
        *(("4,Total,1", True), ("4,Total loss,2", True), ("total,what is it,1", True)),
    ],
)
def test_a_closing_row_of_totals_is_no_sample(tmp_path, caplog, last, is_sample):
    rows = rows_of(tmp_path, f"id,text,label\n1,total,1\n2,b,0\n3,c,1\n{last}\n")
    assert rows[:3] == [("total", "1"), ("b", "0"), ("c", "1")] and len(rows) == 3 + is_sample
    assert ("line 5 holds the table's totals" in caplog.text) != is_sample


def sentiment(path, shape=("batch", "tokens"), rows=22):
    """Counts `good` against `bad`. The inputs' names say nothing, and the padding token is huge."""
    net = Net()
    mask, ids = (net.input(name, shape, np.int64) for name in "pq")
    table = net.rng.normal(0, 0.05, (rows, 32))
    table[2], table[3, 1], table[4, 0] = 500, 3, 3
    hidden = net.op("MatMul", net.op("Gather", net.const(table), ids), net.const(np.eye(32)))
    real = net.op("Unsqueeze", net.op("Cast", mask, to=1), net.ints([2]))
    pooled = net.op("ReduceSum", net.op("Mul", hidden, real), net.ints([1]), keepdims=0)
    pooled = net.op("Div", pooled, net.op("ReduceSum", real, net.ints([1]), keepdims=0))
    return net.output(net.op("MatMul", pooled, net.const(np.eye(32, 2)))).save(path)


@pytest.fixture
def text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 1)])
    tokenizer.enable_padding(length=40, pad_id=2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lines = [f"{WORDS[4 - at % 2]} {' '.join(WORDS[5 + at // 2 :][: at % 7])}\t{at % 2}" for at in range(25)]
    (tmp_path / "train.tsv").write_text("\n".join(["text\tlabel", *lines]))
    (tmp_path / "dev.tsv").write_text("\n".join(["text\tlabel", *lines, "good" + " a" * 30 + "\t1"]))
    return tmp_path


@pytest.mark.parametrize("shape", [("batch", "tokens"), (4, 12), (4, "tokens")])
def test_a_classifier_runs_from_tables_alone(shape, text):
    options = {"tokenizer": text / "tokenizer.json", "backend": "simulate", "out": text / "out"}
    report = run(sentiment(text / "m.onnx", shape), calib=text / "train.tsv", val=text / "dev.tsv", **options)
    assert report.passed and report.quantization.share > 0.9, report.summary()
    assert (report.evaluation.metric.name, report.evaluation.metric.candidate) == ("top-1", 100)
    assert "profile" not in [check.name for check in report.warnings]  # the longest text is longer than any calibrated
    sentence = report.evaluation.worst[0].text
    assert sentence in (text / "out" / SAMPLES_PAGE).read_text()
    assert not any(sentence.encode() in (text / "out" / name).read_bytes() for name in report.files)


def test_padding_is_left_out_of_the_statistics(text):
    found = []
    for shape in (("batch", "tokens"), (4, 12)):
        model = load_model(sentiment(text / "m.onnx", shape))
        source = open_source(text / "train.tsv", model, Recipe(tokenizer=text / "tokenizer.json"), "calib")
        stats = observe(model, {"gather0_out": -1}, source, CPU).tensors["gather0_out"]
        found.append((stats.bins.tolist(), stats.counts.tolist(), stats.high.tolist()))
    assert found[0] == found[1] and max(found[0][2]) == 3


def test_what_does_not_suit_the_model_is_named(text):
    def opened(model, content="text,label\ngood,1\n", **options):
        (text / "a.csv").write_text(content)
        return open_source(text / "a.csv", load_model(model), Recipe(**options), "val")

    model, tokenizer = sentiment(text / "m.onnx"), text / "tokenizer.json"
    with pytest.raises(InputError, match="needs --tokenizer"):
        opened(model)
    with pytest.raises(InputError, match="own tokenizer"):
        opened(sentiment(text / "small.onnx", rows=18), tokenizer=tokenizer)
    with pytest.raises(InputError, match=r"line 2 has the label 'pos'.*--classes"):
        opened(model, "text,label\ngood,pos\n", tokenizer=tokenizer)
    (text / "names").write_text("neg\npos\n")
    assert (
        opened(model, "text,label\ngood,POS\n", tokenizer=tokenizer, classes=text / "names")
        .batch(0)
        .samples[0]
        .class_index
        == 1
    )


VOCABULARY = {word: at for at, word in enumerate(["[UNK]", ",", *"abcd"])}
TOKENIZERS = {
    "words": models.WordLevel(VOCABULARY, "[UNK]"),
    "pieces": models.WordPiece(VOCABULARY, unk_token="[UNK]"),
    "fused": models.BPE(VOCABULARY, [], unk_token="[UNK]", fuse_unk=True),
    "dropping": models.BPE(VOCABULARY, []),
    "unigram": models.Unigram([(word, -1.0) for word in VOCABULARY], 0),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_text_that_the_tokenizer_mostly_does_not_know_is_refused(kind, tmp_path):
    tokenizer = Tokenizer(TOKENIZERS[kind])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = load_model(sentiment(tmp_path / "m.onnx"))
    recipe = Recipe(tokenizer=tmp_path / "tokenizer.json", max_tokens=2)

    def opened(*lines):
        (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
        return open_source(tmp_path / "a.txt", model, recipe, "calib", labels=False)

    assert len(opened("a b c d 好", "a , b c d", "好")) == 3
    with pytest.raises(InputError, match=r"90% of the text in .*a\.txt is unknown tokens.*line 2"):
        opened("a , b , 这部电影非常好看", "很好看 , , ,")


class F1:
    def collect(self, outputs, reference, sample):
        (logits,) = outputs.values()
        return int(logits.argmax()), sample.class_index

    def compute(self, pairs):
        return 200 * sum(given and real for given, real in pairs) / sum(given + real for given, real in pairs)


class Blind(F1):
    def compute(self, pairs):
        return len(pairs)


def test_a_metric_can_be_computed_over_the_whole_data_set(text):
    (text / "dev.csv").write_text(
        "text,label\n" + "".join(f"good {word},{int(word < 'n')}\n" for word in WORDS[5:]) + "bad,0\n"
    )
    model = sentiment(text / "m.onnx")
    options = {"val": text / "dev.csv", "tokenizer": text / "tokenizer.json", "out": text / "out"}
    report = verify_model(model, model, metric=F1, **options)
    assert report.passed and report.evaluation.metric.reference == pytest.approx(200 * 13 / (17 + 13))
    assert "verifies nothing" in verify_model(model, model, metric=Blind(), **options).reason
