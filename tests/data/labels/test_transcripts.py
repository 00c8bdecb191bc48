"""Lines of text and recordings, with their labels in the forms that people keep them in."""

import json
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

from pipeline.core.errors import InputError, MachineError
from pipeline.core.options import DataOptions
from pipeline.data.forms import refuse_unread_options
from pipeline.data.preprocess import preprocessing_for
from pipeline.data.sources import open_source
from tests.graphs import Net
from tests.readers import drawn, line_reader, listener, spoken, write_lines, write_recordings, write_vocabulary
from tests.views import view

TEXTS = ["ab, c", 'de "f"']


def opened(path, net, **options):
    return open_source(path, net.model(), view(DataOptions, **options), "val")


def transcripts(source):
    return [batch.samples[0].transcript for batch in source]


def classifier(shape):
    net = Net()
    means = net.op("ReduceMean", net.input("x", shape), axes=list(range(1, len(shape))))
    return net.output(net.linear(net.op("Flatten", means), 1, 2))


@pytest.fixture
def wavs(tmp_path):
    return write_recordings(tmp_path / "set/wavs", ["ab c", "de f"], ".wav")


@pytest.fixture
def speech(tmp_path):
    charset = write_vocabulary(tmp_path / "vocab.json")
    return lambda path, **options: opened(path, listener(), charset=charset, **options)


LISTS = {
    "LibriSpeech": ("wavs/7.trans.txt", '7-0 ab, c\n7-1 de "f"\n'),
    "LJSpeech": ("metadata.csv", '7-0|1|ab, c\n7-1|2|de "f"\n'),
    "Hugging Face": ("metadata.csv", 'file_name,transcription\nwavs/7-0.wav,"ab, c"\nwavs/7-1.wav,"de ""f"""\n'),
    "Excel": (
        "metadata.csv",
        '\ufeffSet\r\nText;File name\r\nab, c;wavs\\7-0.wav\r\n;\r\n"de ""f""";wavs\\7-1.wav\r\n',
    ),
    "no header": ("labels.csv", '7-0.wav,"ab, c"\n\n7-1.wav,"de ""f"""\n'),
    "unquoted": ("labels.csv", '7-0.wav,ab, c\n7-1.wav, "de ""f"""\n'),
    "all quoted": ("labels.txt", '"7-0.wav"\t"ab, c"\n"7-1.wav"\t"de ""f"""\n'),
    "Common Voice": ("labels.tsv", 'client_id\tpath\tsentence\nx\t7-0.wav\tab, c\ny\t7-1.wav\tde "f"\n'),
    "NeMo": (
        "manifest.jsonl",
        "".join(json.dumps({"audio_filepath": f"wavs/7-{at}.wav", "text": TEXTS[at]}) + "\n" for at in (0, 1)),
    ),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_is_found_from_its_folders_and_serves_as_data_itself(form, wavs, speech):
    name, content = LISTS[form]
    (wavs.parent / name).write_bytes(content.encode())
    (wavs.parent / "README.txt").write_text("About this set")
    for path in (wavs, wavs.parent, wavs.parent / name):
        assert transcripts(speech(path)) == TEXTS


def test_between_bars_the_last_column_counts_in_every_row(wavs, speech):
    (wavs.parent / "metadata.csv").write_text("7-0|Dr. 1|doctor one\n7-1|plain\n")
    assert transcripts(speech(wavs)) == ["doctor one", "plain"]


def test_a_text_file_beside_each_recording(wavs, speech):
    assert not speech(wavs).labelled
    (wavs / "7-0.txt").write_text("ab, c\n")
    with pytest.raises(InputError, match=r"7-1.wav has no transcript"):
        speech(wavs)
    (wavs / "7-1.TXT").write_text('de "f"')
    before = speech(wavs)
    (wavs.parent / "names.txt").write_text("wavs/7-1.wav\n")
    assert transcripts(before) == TEXTS and transcripts(speech(wavs.parent / "names.txt")) == TEXTS[1:]
    (wavs / "7-1.TXT").write_text("de")
    assert speech(wavs).fingerprint() != before.fingerprint() != speech(wavs, sample_rate=8000).fingerprint()


def test_labels_are_used_or_refused(wavs, speech):
    listed = wavs / "labels.txt"
    listed.write_text("other-0 ab\nother-1 cd\n")
    with pytest.raises(InputError, match=r"labels.txt names none of the files"):
        speech(wavs)
    with pytest.raises(InputError, match=r"labels.txt names no image or recording"):
        speech(listed)
    listed.write_text("7-0,1.5,ab\n7-1,2.5,cd\n")
    with pytest.raises(InputError, match="several columns"):
        speech(wavs)
    listed.write_text("7-0 ab\n7-1 cd\n7-2 ef\n")
    with pytest.raises(InputError, match="line 3 names '7-2'"):
        speech(listed)
    with pytest.raises(InputError, match="--charset"):
        opened(wavs, listener())
    assert not opened(wavs, listener(), task="raw").labelled
    (wavs / "more.txt").write_text("7-1 dc\n")
    with pytest.raises(InputError, match="a second, different text"):
        speech(wavs)
    np.savez(wavs / "feed.npz", input_values=spoken("ab"), label=[5, 6])
    with pytest.raises(InputError, match="arrays cannot hold transcripts"):
        speech(wavs / "feed.npz")


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 16_000, 1),
        ("a.WAV", "PCM_24", 44_100, 2),
        ("a.wav", "DOUBLE", 8_000, 6),
        ("a.wav", "ULAW", 8_000, 1),
        ("a.flac", "PCM_16", 48_000, 2),
    ],
)
def test_any_rate_channels_and_sample_type_give_the_same_input(name, subtype, rate, channels, tmp_path):
    def tone(rate):
        return 0.1 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    gains = np.linspace(0, 2, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate, subtype)
    for scale, gain in ((None, 1 / tone(rate).std()), ("unit", 1)):
        (wave,) = opened(tmp_path, listener(), waveform=scale).batch(0).feed["input_values"]
        assert wave.dtype == np.float32
        np.testing.assert_allclose(wave[50:-50] / gain, tone(16_000)[50:-50], atol=0.01)


def test_a_fixed_length_is_padded_and_masked_but_never_cut(wavs):
    def net(length):
        made = listener((1, length))
        for name, shape in (("attention_mask", (1, length)), ("lengths", (1,))):
            made.output(made.op("Identity", made.input(name, shape, np.int64)), dtype=np.int64)
        return made

    feed, real = opened(wavs, net(3200)).batch(0).feed, len(spoken("ab c"))
    assert feed["attention_mask"].sum() == feed["lengths"][0] == real and not feed["input_values"][0, real:].any()
    with pytest.raises(InputError, match=r"7-0.wav lasts 0.16 s"):
        opened(wavs, net(1600)).batch(0)
    with pytest.raises(InputError, match="fixed batch of 2"):
        opened(wavs, listener((2, "samples")))
    with pytest.raises(InputError, match="spectrogram"):
        opened(wavs, classifier((1, 80, 3000)))


def test_bad_recordings_are_named_or_skipped(wavs, speech, monkeypatch):
    (wavs / "bad.wav").write_text("no sound")
    soundfile.write(wavs / "empty.wav", np.zeros(0), 8000)
    soundfile.write(wavs / "long.wav", np.zeros(121_000), 1000)
    for name, cause in (("bad.wav", "Cannot read"), ("empty.wav", "no sound"), ("long.wav", "over 120 s")):
        with pytest.raises(InputError, match=cause) as raised:
            speech(wavs / name).batch(0)
        assert name in str(raised.value)
    assert speech(wavs, skip_corrupt=True).skipped == ("bad.wav", "empty.wav", "long.wav")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MachineError, match="`audio` extra"):
        speech(wavs).batch(0)


def test_recordings_in_a_folder_per_class(tmp_path):
    for name in ("no", "yes"):
        write_recordings(tmp_path / name, ["ab"])
    assert [batch.samples[0].class_index for batch in opened(tmp_path, classifier(("N", "samples")))] == [0, 1]


def test_audio_options_need_recordings(wavs, tmp_path):
    options = view(DataOptions, sample_rate=8000)
    refuse_unread_options([wavs], options)
    with pytest.raises(InputError, match="--sample-rate does not apply"):
        refuse_unread_options([write_lines(tmp_path / "val", ["ab"]).with_suffix("")], options)


def test_lines_keep_their_own_width(tmp_path):
    listed = write_lines(tmp_path / "val", ["ab c", "d"])
    Image.fromarray(drawn("d")[:, :6]).save(tmp_path / "val/1.png")
    for path in (listed, tmp_path / "val"):
        source = opened(path, line_reader())
        assert transcripts(source) == ["ab c", "d"]
        assert [batch.feed["x"].shape for batch in source] == [(1, 3, 8, 32), (1, 3, 8, 8)]
    assert abs(source.batch(1).feed["x"][..., 3:]).max() < 0.01  # the padding


@pytest.mark.parametrize(
    ("shape", "options", "size"),
    [
        (("N", 3, "H", "W"), {}, (48, 192)),
        (("N", 3, "H", "W"), {"size": "16"}, (16, 64)),
        (("N", 3, "H", "W"), {"size": "16x40"}, (16, 40)),
        ((2, 3, 8, 100), {"preprocess": "unit"}, (8, 100)),
        (("N", 3, "H", "W"), {"preprocess": "unit"}, "height of its lines"),
        ((2, 3, 8, "W"), {}, "--size 8x320"),
        (("N", 3, 8, "W"), {"size": "32"}, "takes 8xany"),
    ],
)
def test_the_size_of_a_line(shape, options, size):
    model, given = line_reader(shape=shape).model(), view(DataOptions, **options)
    if isinstance(size, str):
        with pytest.raises(InputError, match=size):
            preprocessing_for(model, given)
    else:
        assert preprocessing_for(model, given).apply(drawn("abcd"))[0].shape[2:] == size


def test_paddleocrs_other_label_files(tmp_path):
    listed, net = write_lines(tmp_path / "val", ["a", "b"]), classifier(("N", 3, 8, 32))
    listed.write_text("val/0.png\t180\nval/1.png\t0\n")
    with pytest.raises(InputError, match=r"line 1 has the label '180'.*--classes"):
        opened(listed, net, preprocess="paddleocr")
    (tmp_path / "angles").write_text("0\n180\n")
    source = opened(listed, net, preprocess="paddleocr", classes=tmp_path / "angles")
    assert [batch.samples[0].class_index for batch in source] == [1, 0]
    listed.write_text('val/0.png\t[{"transcription": "a", "points": [[0, 0], [4, 0], [4, 4], [0, 4]]}]\n')
    with pytest.raises(InputError, match="a detector's labels"):
        opened(listed, line_reader())
