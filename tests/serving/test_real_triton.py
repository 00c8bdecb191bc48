"""A real Triton server, from NVIDIA's nvidia-pytriton wheel. `make triton` installs it, beside NumPy 1.

It has only the Python backend. The other configs go as far as the server's core, which then finds no backend.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

import trt_pipeline
from pipeline.data.images import decode_image
from tests.data.text.test_tables import sentiment, text  # noqa: F401
from tests.exports import classifier, release_of, with_scalars
from tests.releases import passed_release
from tests.sources import ROOT
from tests.tasks import test_maps

VENV = ROOT / ".venv/triton"
PATIENCE = 120  # seconds after which a server that hangs fails the test
FACTS = """
import numpy, sysconfig
print(sysconfig.get_path("purelib"), sysconfig.get_python_version(), sysconfig.get_config_var("LIBDIR"), sep="\\n")
print(numpy.__version__)
"""
CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
pytestmark = pytest.mark.skipif(not (VENV / "installed").exists(), reason="needs `make triton`")


@contextmanager
def triton(repository, *flags):
    """Yields a client of a server that listens on the loopback address alone."""
    site, python, libraries, numpy = subprocess.check_output([VENV / "bin/python", "-c", FACTS], text=True).splitlines()
    assert numpy.startswith("1.")
    home, backends = f"{site}/pytriton/tritonserver", repository.with_name("backends")
    shutil.copytree(f"{home}/backends", backends, dirs_exist_ok=True)
    shutil.copy(f"{home}/python_backend_stubs/{python}/triton_python_backend_stub", backends / "python")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [f"{home}/bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backends}"]
    words += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    variables = os.environ | {
        "PATH": f"{VENV.resolve() / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{libraries}:{site}/nvidia_pytriton.libs",
        "PYTHONPATH": str(ROOT),
    }
    with (log := repository.with_name("triton.log")).open("w") as stream:
        server = subprocess.Popen([*words, *flags], env=variables, stdout=stream, stderr=stream)
    try:
        with grpc.InferenceServerClient(
            f"127.0.0.1:{port}",
            channel_args=CHANNEL,
        ) as client:
            wait_until(lambda: server.poll() is not None or client.is_server_live())
            assert server.poll() is None
            yield client
    finally:
        server.terminate()
        server.wait(PATIENCE)
        print(log.read_text())


def wait_until(is_done):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(InferenceServerException):
            if is_done():
                return
        time.sleep(0.1)
    pytest.fail("The server does not answer.")


def ask(client, model, rows, name="image"):
    given = grpc.InferInput(name, np.shape(np.array(rows, object)), "BYTES")
    answer = client.infer(model, [given.set_data_from_numpy(np.array(rows, object))], client_timeout=PATIENCE)
    return answer, [json.loads(row[0]) for row in answer.as_numpy("result")]


def same_detections(found, expected):
    """The server has other builds of OpenCV and NumPy, whose last digits may differ."""
    assert [each["name"] for each in found["detections"]] == [each.name for each in expected.detections] != []
    for each, wanted in zip(found["detections"], expected.detections, strict=True):
        assert [each["score"], *each["xyxy"]] == pytest.approx([wanted.score, *wanted.xyxy], abs=0.06)


def test_the_newest_version_gives_predicts_detections_to_concurrent_clients(tmp_path):
    repository = tmp_path / "repository"
    passed_release(tmp_path, conf=0.6)
    assert trt_pipeline.export(tmp_path / "out", "triton-python", out=repository, name="shapes").version == 1
    with trt_pipeline.load(tmp_path / "out") as first:
        (tmp_path / "names").write_text("".join(f"new {name}\n" for name in first.deployment.classes))
    passed_release(tmp_path, method="max")
    renamed = {"out": repository, "name": "shapes", "classes": tmp_path / "names"}
    assert trt_pipeline.export(tmp_path / "out", "triton-python", **renamed).version == 2
    files = sorted((tmp_path / "images/val").iterdir())
    with trt_pipeline.load(tmp_path / "out", classes=tmp_path / "names") as second:
        expected = second.predict(files)
    # A third, for TensorRT, has no engine yet. It must leave the second in service.
    assert trt_pipeline.export(tmp_path / "out", "triton", out=repository, name="shapes").version == 3
    shutil.rmtree(tmp_path / "out")

    with triton(repository) as client, ThreadPoolExecutor(8) as pool:
        wanted = [[at % len(files) for at in range(start, start + 1 + start % 3)] for start in range(32)]
        asked = [pool.submit(ask, client, "shapes", [[files[at].read_bytes()] for at in rows]) for rows in wanted[:16]]
        damaged = pool.submit(ask, client, "shapes", [[b"no image"]])
        asked += [pool.submit(ask, client, "shapes", [[files[at].read_bytes()] for at in rows]) for rows in wanted[16:]]
        for rows, request in zip(wanted, asked, strict=True):
            answer, results = request.result()
            assert answer.get_response().model_version == "2"
            for at, result in zip(rows, results, strict=True):
                same_detections(result, expected[at])
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*cannot be read: it is damaged"):
            damaged.result()
        (counts,) = client.get_inference_statistics("shapes", "2").model_stats
        assert counts.execution_count < len(asked)  # requests were joined


def test_texts_and_restored_images_are_served_and_parameters_reach_load(text):  # noqa: F811
    tokens = {"tokenizer": text / "tokenizer.json", "calib": text / "train.tsv", "val": text / "dev.tsv"}
    assert trt_pipeline.run(sentiment(text / "words.onnx"), backend="simulate", out=text / "a", **tokens).passed
    for number in range(2):
        test_maps.save(text / f"noisy/{number}.png", test_maps.noisy(number))
    (text / "b").mkdir()
    model, images = test_maps.denoiser(text / "b/denoiser.onnx"), {"preprocess": "unit", "task": "restore"}
    assert trt_pipeline.verify_model(model, model, val=text / "noisy", out=text / "b", **images).passed
    for release, name in (("a", "words"), ("b", "denoiser"), ("a", "strict")):
        trt_pipeline.export(text / release, "triton-python", out=text / "repository", name=name)
    with (text / "repository/strict/config.pbtxt").open("a") as config:
        config.write('parameters { key: "require" value { string_value: "executed" } }')

    with triton(text / "repository", "--model-control-mode=explicit") as client:
        for name in ("words", "denoiser"):
            client.load_model(name)
        _, results = ask(client, "words", [[b"good a"], ["bad café".encode()]], "text")
        answer, _ = ask(client, "denoiser", [[(text / "noisy/0.png").read_bytes()]])
        with pytest.raises(InferenceServerException, match="No engine can run"):
            client.load_model("strict")
    assert [result["top"][0]["class"] for result in results] == [1, 0]
    restored = decode_image(answer.as_numpy("restored")[0, 0], "It")
    np.testing.assert_allclose(restored, trt_pipeline.load(text / "b").predict(text / "noisy/0.png")[0].image, atol=1)


def test_the_core_accepts_the_configs_of_the_other_backends(tmp_path):
    repository, builders = tmp_path / "repository", {}
    for target in ("tensorrt", "onnxruntime"):
        builders[f"batched_{target}"] = lambda folder, target=target: classifier(folder, target=target)
        builders[f"scalar_{target}"] = lambda folder, target=target: release_of(with_scalars(), folder, target=target)
    for name, build in builders.items():
        (tmp_path / name).mkdir()
        build(tmp_path / name)
        trt_pipeline.export(tmp_path / name / "out", "triton", out=repository, name=name)
        (repository / name / "1").mkdir(exist_ok=True)
    passed_release(tmp_path, serve="triton")
    trt_pipeline.export(tmp_path / "out", "triton-served", out=repository, name="served")
    (repository / "served/1").mkdir()
    shutil.copytree(repository / "scalar_onnxruntime", broken := repository / "broken")
    settings = (broken / "config.pbtxt").read_text().replace("scalar_onnxruntime", "broken")
    (broken / "config.pbtxt").write_text(settings.replace("dims: 1\n}", "dims: 1\nreshape {}\n}"))

    with triton(repository, "--model-control-mode=explicit", "--disable-auto-complete-config") as client:
        for name in (*builders, "served", "broken"):
            with pytest.raises(InferenceServerException) as refusal:
                client.load_model(name)
            assert ("unable to find backend library" in str(refusal.value)) == (name != "broken")
