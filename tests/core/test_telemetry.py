"""Each case is a new process with a stand-in for ONNX Runtime, so that a failure here sends nothing."""

import os
import pickle
import subprocess
import sys

import pytest

from pipeline.core.runtime.runner import execution_providers
from tests.sources import ROOT

STAND_IN = """
import os
print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
os._exit(0)
"""
ALREADY_LOADED = """
import sys, types
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: print("stopped"))
import trt_pipeline
"""
API = "import trt_pipeline, onnxruntime"
WORKER = f"import pickle; pickle.loads({pickle.dumps(execution_providers)!r})"  # how a Dask worker meets our code


@pytest.mark.parametrize(
    ("code", "given", "said"),
    [
        *((API, None, "1"), (API, "", "1"), (API, "0", "0"), (WORKER, None, "1")),
        *((ALREADY_LOADED, None, "stopped"), (ALREADY_LOADED, "0", "")),
    ],
    ids=["api", "empty", "chosen", "worker", "loaded", "loaded-and-chosen"],
)
def test_telemetry_is_off_before_onnx_runtime_loads_unless_the_user_chose(tmp_path, code, given, said):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    env = os.environ | {"PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": given}
    if given is None:
        del env["ORT_DISABLE_TELEMETRY"]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True).strip() == said
