"""`predict`'s limits and inputs, and what it leaves in --save."""

import json
import shutil
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from faster_coco_eval.core.mask import encode
from hypothesis import given, settings
from hypothesis import strategies as st

import trt_pipeline
from pipeline import InputError, MachineError, load, verify_model
from pipeline.cli import execute
from pipeline.core.runtime import parallel
from pipeline.data.images import read_image
from pipeline.serving.inputs import pictures
from pipeline.serving.preparing import restored_in_tiles
from pipeline.serving.results import run_lengths
from pipeline.serving.video import Video
from tests.releases import passed_release
from tests.tasks import test_maps

pytest_plugins = ["tests.standins.machine"]
pytestmark = pytest.mark.usefixtures("no_gpu")
FRAMES = 40


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return passed_release(tmp_path_factory.mktemp("released")).folder


@pytest.fixture(scope="module")
def images(release):
    return sorted((release.parent / "images/val").iterdir())


@pytest.fixture(scope="module")
def video(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "clip.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (128, 128))
    for number in range(FRAMES):
        writer.write(cv2.resize(cv2.imread(str(images[number % len(images)])), (128, 128)))
    writer.release()
    return path


def saved(folder):
    return json.loads((folder / "detections.json").read_text())["results"]


@pytest.mark.parametrize("served", [True, False])
def test_iou_classes_and_max_det_limit_the_detections(release, images, served):
    predictor = load(release, served=served)

    def found(**limits):
        return predictor.predict(images[0], 0.01, **limits)[0].detections

    every = found()
    assert len(found(iou=0.05)) < len(every) < len(found(iou=0.99))
    assert found(max_det=2) == every[:2]
    last = next(each for each in reversed(every) if each.name != every[0].name)
    of_its_class = [each for each in every if each.name == last.name]
    assert found(classes=last.name) == found(classes=[last.class_index]) == of_its_class
    assert found(classes=last.name, max_det=1) == of_its_class[:1]
    assert found(classes=[]) == []


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"iou": 70}, "iou is 70"),
        ({"max_det": 0}, "max_det is 0"),
        ({"classes": "disk"}, "no class 'disk'. Did you mean 'disc'"),
        ({"classes": [99]}, "no class 99"),
    ],
)
def test_a_wrong_limit_is_refused_before_anything_is_written(release, images, tmp_path, limits, message):
    with pytest.raises(InputError, match=message):
        trt_pipeline.predict(release, images, save=tmp_path / "seen", **limits)
    assert not (tmp_path / "seen").exists()


def test_the_command_takes_the_limits_and_a_file_of_names(release, images, tmp_path):
    command = ["predict", str(release), *map(str, images), "--save", str(tmp_path), "--conf", "0.01"]
    assert execute([*command, "--classes", "disc,1", "--max-det", "3", "--iou", "0.5"]) == 0
    assert {each["class"] for entry in saved(tmp_path) for each in entry["detections"]} == {0, 1}
    assert max(len(entry["detections"]) for entry in saved(tmp_path)) == 3
    (tmp_path / "names").write_text("w\nx\ny\nz")
    assert execute([*command, "--classes", str(tmp_path / "names")]) == 0
    assert {each["name"] for entry in saved(tmp_path) for each in entry["detections"]} == set("wxyz")


def test_a_video_gives_a_result_for_each_frame(release, images, video):
    results = load(release).predict([images[0], video])
    assert [(each.source, each.frame) for each in results] == [
        (str(images[0]), None),
        *((str(video), number) for number in range(FRAMES)),
    ]
    assert results[1].detections and results[1] == results[1 + len(images)] != results[2]


def test_a_url_is_read_and_its_password_is_not_saved(release, video, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=video.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    try:
        url = f"http://me:secret@{host}/clip.avi?token=secret"
        assert load(release).predict(url) == load(release).predict(video)
        assert execute(["predict", str(release), url, "--save", str(tmp_path)]) == 0
        with pytest.raises(InputError, match=f"Cannot read the video http://{host}/none.avi. "):
            load(release).predict(url.replace("clip", "none"))
    finally:
        server.shutdown()
        server.server_close()
    assert [entry["file"] for entry in saved(tmp_path)] == [f"http://{host}/clip.avi"] * FRAMES
    assert "secret" not in str(list(tmp_path.iterdir())) + Video("rtsp://me:sec/ret@camera/1").name.replace("/", "")


def test_a_camera_is_saved_when_it_is_stopped(release, video, tmp_path, monkeypatch):
    real = cv2.VideoCapture

    class Camera:
        def __init__(self):
            self.file = real(str(video))
            self.isOpened, self.release = self.file.isOpened, self.file.release

        def get(self, what):
            return 0

        def read(self):
            time.sleep(2 * parallel.SLOW_ITEM_SECONDS)
            if self.file.get(cv2.CAP_PROP_POS_FRAMES) == 5:
                raise KeyboardInterrupt
            return self.file.read()

    monkeypatch.setattr(cv2, "VideoCapture", lambda source: Camera() if source == 1 else real(source))
    assert next(load(release).stream(1)).source == "camera 1"
    assert execute(["predict", str(release), "1", "--save", str(tmp_path)]) == 0
    assert [entry["frame"] for entry in saved(tmp_path)] == [0, 1, 2, 3, 4]
    assert real(str(tmp_path / "0000_camera_1.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 5


def test_a_frame_may_be_overwritten_as_soon_as_it_is_given(release, images):
    frames = [cv2.resize(read_image(path), (128, 128)) for path in images]
    buffer, predictor = np.empty_like(frames[0]), load(release)

    def camera():
        for frame in frames:
            buffer[...] = frame
            yield buffer

    assert predictor.predict(camera()) == [predictor.predict(frame)[0] for frame in frames]


def test_work_overlaps_on_threads_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr(parallel, "SLOW_ITEM_SECONDS", 60)
    both = threading.Barrier(2, timeout=30)
    assert list(parallel.overlapped(lambda item: (both.wait(), item)[1], range(6), lambda item: False)) == list(
        range(6)
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:9000] + bytes(9000) + data[18000:]]
)
def test_a_damaged_video_is_an_error_and_all_else_is_saved(release, images, video, tmp_path, damage, capsys):
    (tmp_path / "bad.avi").write_bytes(damage(video.read_bytes()))
    (tmp_path / "bad.jpg").write_text("no picture")
    given = [tmp_path / "bad.avi", images[0], tmp_path / "bad.jpg", images[1]]
    assert execute(["predict", str(release), *map(str, given), "--save", str(tmp_path / "seen")]) == 2
    said = capsys.readouterr().err
    assert "bad.avi is damaged or cut short" in said and "bad.jpg" in said and "--skip-corrupt" not in said
    files = [entry["file"] for entry in saved(tmp_path / "seen")]
    assert files[-2:] == list(map(str, images[:2])) and 0 < files.count(str(given[0])) < FRAMES


def test_a_full_disk_is_an_error_and_leaves_no_broken_video(release, video, tmp_path, monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    real = av.open
    monkeypatch.setattr(
        av, "open", lambda *given, **more: real("/dev/full", "w", "mp4") if "w" in given else real(*given, **more)
    )
    with pytest.raises(MachineError, match=r"Cannot write .*0000_clip\.mp4: No space"):
        trt_pipeline.predict(release, video, save=tmp_path)
    assert not list(tmp_path.glob("*.mp4"))


def encoded(path, times, rate=30):
    noise = np.random.default_rng(0).integers(256, size=(len(times), 48, 64, 3), dtype=np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=48)
        for pts, pixels in zip(times, noise, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_a_hole_is_told_from_a_rate_that_varies(suffix, tmp_path):
    times = [*range(60), *range(60, 300, 10)]
    path = encoded(tmp_path / f"clip{suffix}", times)
    assert len(list(pictures(path))) == len(times)
    data = path.read_bytes()
    fifth = len(data) // 5
    path.write_bytes(data[: 2 * fifth] + bytes(fifth) + data[3 * fifth :])
    with pytest.raises(InputError, match="damaged or cut short"):
        list(pictures(path))


def test_a_title_that_is_not_utf8_does_not_matter(tmp_path):
    path = encoded(tmp_path / "clip.avi", range(5))
    data = path.read_bytes()
    assert b"Lavf" in data  # the muxer's name, in the metadata
    path.write_bytes(data.replace(b"Lavf", b"Caf\xe9"))
    assert len(list(pictures(path))) == 5


def test_an_uneven_frame_rate_is_written(release, tmp_path):
    path = encoded(tmp_path / "slow.mp4", [pts for pts in range(37) if pts != 5], rate=120)
    trt_pipeline.predict(release, path, save=tmp_path / "seen")
    assert len(list(pictures(tmp_path / "seen/0000_slow.mp4"))) == 36


def test_only_its_own_files_are_replaced_or_left_out(release, images, tmp_path):
    for path in images[:2]:
        shutil.copy(path, tmp_path)
    for _ in range(2):
        assert len(trt_pipeline.predict(release, tmp_path, save=tmp_path).results) == 2
    for name in ("detections.json", f"0000_{images[0].stem}.jpg"):
        ours = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(ours + b" ")
        with pytest.raises(InputError, match=f"{name} exists"):
            trt_pipeline.predict(release, images[0], save=tmp_path)
        assert (tmp_path / name).read_bytes() == ours + b" "
        (tmp_path / name).write_bytes(ours)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no images"):
        trt_pipeline.predict(release, [images[0], tmp_path / "empty"], save=tmp_path)


@pytest.mark.parametrize("shape", [(1, 1), (1, 70_000), (5000, 2)])
def test_a_very_thin_picture_is_drawn(release, tmp_path, shape):
    cv2.imwrite(str(tmp_path / "thin.png"), np.zeros(shape, np.uint8))
    trt_pipeline.predict(release, tmp_path / "thin.png", save=tmp_path / "seen")
    assert read_image(next((tmp_path / "seen").glob("0000_*"))).shape[:2] == shape


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.integers(16, 40), st.integers(1, 3))
def test_tiles_cover_the_picture_and_hide_their_edges(shape, side, scale):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)

    def restore(tile):
        return cv2.blur(tile, (3, 3)).repeat(scale, 0).repeat(scale, 1)

    np.testing.assert_array_equal(restored_in_tiles(image, (side, side + 3), restore), restore(image))


def test_a_restoration_of_one_size_restores_the_whole_picture(tmp_path):
    for number in range(2):
        test_maps.save(tmp_path / f"noisy/{number}.png", test_maps.noisy(number))
    model = test_maps.denoiser(tmp_path / "m.onnx")
    verify_model(model, model, val=tmp_path / "noisy", preprocess="unit", task="restore", out=tmp_path / "out")
    predictor, small = load(tmp_path / "out"), test_maps.noisy(0).astype(np.uint8)
    whole, alone = (predictor.predict(image)[0].image for image in (np.tile(small, (2, 3, 1)), small))
    assert whole.shape == (2 * len(small), 3 * len(small), 3)
    inner = np.s_[4:-4, 4:-4]
    for row in np.split(whole, 2):
        for tile in np.split(row, 3, axis=1):
            np.testing.assert_allclose(tile[inner], alone[inner], atol=1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3000), max_size=12), st.integers(1, 40))
def test_a_mask_is_encoded_as_the_coco_evaluator_does_it(runs, height):
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    mask = np.resize(np.r_[pixels, False], (len(pixels) // height + 1, height)).T
    expected = encode(np.asfortranarray(mask, np.uint8))
    assert run_lengths(mask) == {"size": list(mask.shape), "counts": expected["counts"].decode()}
