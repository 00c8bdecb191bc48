import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.files import read_text


@settings(max_examples=200)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff\0")))
@example("")
@example("круг°\n€")
@example("# coding: cp1252\nµm²")
def test_utf_8_is_never_misread(tmp_path, text):
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "a").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("word", "encoding", "line"),
    [
        *(("café", "cp1252", 4), ("хорошо", "cp1251", 4), ("很好", "gbk", 4), ("良い", "shift_jis", 4)),
        *(("good", "utf-16", 1), ("good", "utf-16-le", 1), ("good", "utf-16-be", 1), ("good", "utf-32", 1)),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_other_encoding_is_refused_with_its_line(tmp_path, monkeypatch, word, encoding, line, newline):
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 7)
    (tmp_path / "a.csv").write_bytes(newline.join(["text", "one", "two", word, "three"]).encode(encoding))
    with pytest.raises(InputError, match=rf"a\.csv, line {line} .*is not UTF-8.*CSV UTF-8"):
        read_text(tmp_path / "a.csv")
