"""The output folder under reuse, edits, failed gates, kills, a full disk and two runs at once."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from pipeline.build.job import timing_cache_copy
from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file, write_atomic
from pipeline.core.formats import read_toml
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import log
from pipeline.release import cache
from pipeline.release.workspace import Workspace
from tests.sources import ROOT

MADE = ("model.int8.onnx", "plan.json", "plan.npz", "model.engine")


def stage(ws, tag, names=MADE):
    for name in names:
        write_atomic(ws.path(name), f"{name} {tag}")
    return tag


def conclude(ws, passed):
    write_atomic(ws.path("report.json"), str(passed))
    ws.accept_engines() if passed else ws.reject_engines()
    manifest = {"format": "trt-pipeline-manifest", "verdict": "pass" if passed else "fail", "files": ws.contents()}
    write_atomic(ws.path("manifest.json"), json.dumps(manifest))
    ws.publish(passed)


def release(out, tag, passed=True, inputs=()):
    with Workspace(out, inputs) as ws:
        ws.cached("make", tag, lambda: stage(ws, tag))
        conclude(ws, passed)
    return ws


def whole(folder):
    """The tag of the passing release in a folder, if every file of it is there."""
    if not (folder / "manifest.json").exists():
        return None
    manifest = json.loads((folder / "manifest.json").read_text())
    assert all(hash_file(folder / name) == digest for name, digest in manifest["files"].items())
    return (folder / "model.engine").read_text().split()[1] if manifest["verdict"] == "pass" else None


def names(folder):
    return {path.name for path in folder.iterdir()} - {".trt-pipeline"}


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_a_stage_is_reused_only_under_the_same_key_code_and_libraries(tmp_path, monkeypatch):
    assert [release(tmp_path, tag).reused for tag in "aaba"] == [[], ["make"], [], ["make"]]
    monkeypatch.setattr(cache, "code_digest", lambda: "edited")
    assert release(tmp_path, "a").reused == []
    monkeypatch.setattr(cache, "library_versions", lambda: {"onnx": "99"})
    assert release(tmp_path, "a").reused == []


def test_a_reused_stage_repeats_the_warnings_on_its_result_without_their_paths(tmp_path, caplog):
    model, notes = tmp_path / "secret/model.onnx", tmp_path / "notes"
    notes.write_text("my notes")

    def produce():
        list(in_order(log.warning, [f"{model} is odd"]))
        with timing_cache_copy(notes) as copy:
            copy.write_text("ftrt new")

    for expected in ([f"{model} is odd", f"{notes} is no timing cache"], [".../model.onnx is odd"]):
        caplog.clear()
        with Workspace(tmp_path / "out", [model]) as ws:
            ws.cached("make", "key", produce)
        assert [message.partition(" of this")[0] for message in caplog.messages] == expected


def test_every_library_that_can_change_a_result_is_in_the_key():
    project = read_toml(ROOT / "pyproject.toml")["project"]
    extras = project["optional-dependencies"]
    needed = [*project["dependencies"], *(each for name in extras.keys() - {"dev"} for each in extras[name])]
    without_effect = {"av", "dask", "filelock", "platformdirs", "rich", "threadpoolctl", "tomli", "torch"}
    without_effect |= {"ijson", "pydantic", "pyyaml", "tritonclient", "typer", "xxhash"}
    assert {re.match(r"[\w-]+", each)[0] for each in needed} - set(cache.LIBRARIES) == without_effect


@pytest.mark.parametrize("part", ["files", "entries"])
@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: path.write_bytes(path.read_bytes().replace(b'"a"', b'"b"').replace(b" a", b" b"))],
)
def test_a_damaged_cache_is_not_used(tmp_path, part, damage):
    release(tmp_path, "a")
    for path in (tmp_path / ".trt-pipeline" / "cache" / part).iterdir():
        damage(path)
    assert release(tmp_path, "a").reused == []
    assert whole(tmp_path) == "a"


def test_large_files_are_linked_and_an_edit_of_one_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 1)
    release(tmp_path, "a")
    assert (tmp_path / "model.int8.onnx").stat().st_nlink == 2
    (tmp_path / "model.int8.onnx").write_text("edited in place")
    assert release(tmp_path, "a").reused == []
    assert (tmp_path / "model.int8.onnx").read_text() == "model.int8.onnx a"


def test_nested_stages_bring_back_all_their_files(tmp_path):
    def outer(ws):
        return ws.cached("inner", 1, lambda: stage(ws, "x", ["stats.npz"])) + stage(ws, "y", ["plan.json"])

    for reused in ([], ["outer"]):
        with Workspace(tmp_path) as ws:
            assert ws.cached("outer", 1, lambda: outer(ws)) == "xy"
            assert (ws.reused, set(ws.contents())) == (reused, {"stats.npz", "plan.json"})


def test_old_entries_are_pruned(tmp_path):
    for tag in "abcde":
        release(tmp_path, tag)
    assert len(list((tmp_path / ".trt-pipeline" / "cache" / "files").iterdir())) == 2 * len(MADE)


def test_an_entry_under_another_key_is_not_used(tmp_path):
    entries = tmp_path / ".trt-pipeline" / "cache" / "entries"
    release(tmp_path, "a")
    [first] = entries.iterdir()
    release(tmp_path, "b")
    [second] = set(entries.iterdir()) - {first}
    shutil.copyfile(second, first)
    assert (release(tmp_path, "a").reused, whole(tmp_path)) == ([], "a")


def test_a_failed_run_keeps_the_last_good_release_and_names_no_engine(tmp_path):
    release(tmp_path, "good")
    for tag in ("bad", "worse"):
        release(tmp_path, tag, passed=False)
        assert not (tmp_path / "model.engine").exists()
        assert (tmp_path / "model.engine.rejected").read_text().endswith(tag)
        assert whole(tmp_path / "last-good") == "good"
    assert [path.parent.name for path in tmp_path.rglob("model.engine")] == ["last-good"]
    release(tmp_path, "better")
    assert names(tmp_path) == {*MADE, "report.json", "manifest.json"}


def test_a_new_model_takes_the_old_verdict_engine_and_exports_away(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    release(tmp_path, "a")
    with Workspace(tmp_path) as ws:
        stage(ws, "a", ["calibration.cache"])
        ws.publish(exports=True)
    release(tmp_path, "a")
    for tag, left in (
        ("a", {*MADE, "report.json", "manifest.json", "calibration.cache", "exported.json"}),
        ("b", {*MADE[:3], "last-good"}),
    ):
        with Workspace(tmp_path) as ws:
            stage(ws, tag, MADE[:3])
            ws.publish()
        assert names(tmp_path) == {*left, "notes.txt"}
    assert whole(tmp_path / "last-good") == "a"


def test_building_in_place_keeps_the_model_and_drops_the_verdict(tmp_path):
    release(tmp_path, "a")
    with Workspace(tmp_path, [tmp_path / "model.int8.onnx"]) as ws:
        stage(ws, "b", ["model.rtx.engine"])
        ws.publish()
    assert names(tmp_path) == {*MADE[:3], "model.rtx.engine", "last-good"}


def test_an_engine_verified_in_place_is_renamed_by_each_verdict_and_never_lost(tmp_path):
    with Workspace(tmp_path) as ws:
        stage(ws, "a", [*MADE, "build.json"])
        ws.publish()
    for passed, before, after in (
        (False, "model.engine", "model.engine.rejected"),
        (True, "model.engine.rejected", "model.engine"),
    ):
        with Workspace(tmp_path, [tmp_path / before]) as ws:
            conclude(ws, passed)
        assert names(tmp_path) == {*MADE[:3], "build.json", after, "report.json", "manifest.json"}
    assert whole(tmp_path) == "a"


def test_an_edited_plan_replayed_in_place_is_kept_and_so_is_the_release(tmp_path):
    release(tmp_path, "a")
    (tmp_path / "plan.json").write_text("edited")
    release(tmp_path, "b", passed=False, inputs=[tmp_path / "plan.json"])
    kept = tmp_path / "replaced" / "1"
    assert [(kept / name).read_text() for name in ("plan.json", "plan.npz")] == ["edited", "plan.npz a"]
    assert whole(tmp_path / "last-good") == "a"


def test_files_of_others_under_our_names_are_set_aside(tmp_path):
    (tmp_path / "report.json").write_text("theirs")
    (tmp_path / "last-good").mkdir()
    (tmp_path / "last-good" / "photo.jpg").write_text("theirs")
    release(tmp_path, "a")
    release(tmp_path, "b", passed=False)
    assert {path.name: path.read_text() for path in tmp_path.glob("replaced/*/*")} == dict.fromkeys(
        ("report.json", "photo.jpg"), "theirs"
    )


def test_an_input_in_last_good_outlives_a_pass(tmp_path):
    release(tmp_path, "a")
    release(tmp_path, "b", passed=False)
    release(tmp_path, "c", inputs=[tmp_path / "last-good" / "plan.json"])
    assert whole(tmp_path / "last-good") == "a"


def test_reports_about_another_file_do_not_displace_a_release(tmp_path):
    release(tmp_path, "a")
    for passed in (True, False):
        with Workspace(tmp_path) as ws:
            conclude(ws, passed)
        assert names(tmp_path) == {"report.json", "manifest.json", "last-good"}
        assert whole(tmp_path / "last-good") == "a"


def test_a_folder_copied_without_its_hidden_part_is_still_understood(tmp_path):
    release(tmp_path, "a")
    shutil.rmtree(tmp_path / ".trt-pipeline")
    release(tmp_path, "b", passed=False)
    assert whole(tmp_path / "last-good") == "a"
    assert not (tmp_path / "replaced").exists()


def test_bad_input_changes_nothing(tmp_path):
    def refuse(out):
        with pytest.raises(InputError), Workspace(out) as ws:
            ws.cached("make", "b", lambda: stage(ws, "b"))
            raise InputError("NaN")

    refuse(tmp_path / "new" / "out")
    refuse(tmp_path)
    assert not list(tmp_path.iterdir())
    release(tmp_path, "a")
    refuse(tmp_path)
    assert whole(tmp_path) == "a"
    with pytest.raises(InputError, match="is a file"):
        release(tmp_path / "plan.json" / "out", "a")


@pytest.mark.parametrize("passed", [True, False])
def test_a_kill_before_any_change_on_disk_leaves_a_whole_release(tmp_path, passed, monkeypatch):
    """A copy of the folder just before each change is what a kill at that moment leaves."""
    out, moments, busy = tmp_path / "out", [], []
    release(out, "old")
    release(out, "failed", passed=False)
    release(out, "good")

    def watch(call):
        def watched(*arguments, **options):
            if not busy:
                busy.append(True)
                moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
                busy.clear()
            return call(*arguments, **options)

        return watched

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, watch(getattr(Path, name)))
        release(out, "new", passed)
    assert len(moments) > 20
    for folder in moments:
        assert (whole(folder) or whole(folder / "last-good")) in ("good", "new" if passed else "good")
        tags = {(folder / name).read_text().removeprefix(name) for name in MADE if (folder / name).exists()}
        assert tags in (set(), {" good"}, {" new"})
        assert (folder / "manifest.json").exists() <= (folder / "report.json").exists()
        release(folder, "new", passed)
        assert names(folder) == names(out)
        assert whole(folder if passed else folder / "last-good") == ("new" if passed else "good")


def test_a_full_disk_at_any_write_leaves_a_whole_release(tmp_path, monkeypatch):
    release(tmp_path / "start", "good")
    for failing in count():
        out, calls = shutil.copytree(tmp_path / "start", tmp_path / str(failing)), count()

        def fill(call, calls=calls, failing=failing):
            def filled(*arguments, **options):
                result = call(*arguments, **options)
                if next(calls) >= failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return result

            return filled

        with monkeypatch.context() as patch, suppress(MachineError):
            patch.setattr(os, "fsync", fill(os.fsync))
            patch.setattr(shutil, "copyfile", fill(shutil.copyfile))
            release(out, "new", passed=False)
            break
        assert (whole(out) or whole(out / "last-good")) == "good"
        assert not list(out.rglob(".partial*"))
    assert failing > 20


def test_a_killed_process_frees_the_lock_and_its_finished_stage_is_reused(tmp_path):
    script = (
        "import sys; from pipeline.release.workspace import Workspace\n"
        "with Workspace(sys.argv[1]) as ws:\n"
        "    ws.cached('make', 1, lambda: ws.path('plan.json').write_text('whole'))\n"
        "    ws.path('model.engine').write_text('half'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.kill()
    assert not names(tmp_path)
    with Workspace(tmp_path) as ws:
        assert ws.cached("make", 1, pytest.fail) == len("whole")
        assert ws.publish() == [tmp_path / "plan.json"]


def test_a_second_run_waits_for_the_first(tmp_path, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr("pipeline.release.workspace.log.warning", lambda *_: waiting.set())
    second = threading.Thread(target=release, args=(tmp_path / "out", "second"))
    with pytest.raises(InputError), Workspace(tmp_path / "out") as ws:
        stage(ws, "first")
        second.start()
        assert waiting.wait(30)
        assert ws.path("plan.json").read_text().endswith("first")
        raise InputError("so that the first removes the folder under the second")
    second.join()
    assert whole(tmp_path / "out") == "second"
