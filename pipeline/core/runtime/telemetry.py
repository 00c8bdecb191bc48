"""ONNX Runtime's telemetry, which by default stores a device id and reports each session to its vendor."""

import os
import sys

SWITCH = "ORT_DISABLE_TELEMETRY"


def turn_off_telemetry() -> None:
    """Turns it off for this process and its children, unless the user has set the switch either way."""
    if os.environ.get(SWITCH):
        return
    os.environ[SWITCH] = "1"
    # The switch is read on import. After that, only further events can be stopped.
    if loaded := sys.modules.get("onnxruntime"):
        loaded.disable_telemetry_events()
