"""The model that Triton's Python backend runs: encoded images or texts in, the results of `predict` out.

An export's model.py imports it by this name.
"""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend
from PIL import Image

from pipeline.api import load
from pipeline.core.errors import InputError, PipelineError
from pipeline.data.images import decode_image
from pipeline.serving.results import Prediction, RestoreResult
from pipeline.serving.server_model import LABELS


class TritonPythonModel:
    """One version of the model. Triton calls these three methods."""

    def initialize(self, args: dict[str, str]) -> None:
        """Loads the version's release. The config's parameters are options of `load`."""
        version = Path(args["model_repository"], args["model_version"])
        options: dict[str, Any] = {"classes": version / LABELS} if (version / LABELS).is_file() else {}
        for name, value in json.loads(args["model_config"]).get("parameters", {}).items():
            if name.islower():  # those in capitals are the backend's own
                options[name] = value["string_value"]
        self.predictor = load(version / "release", **options)
        backend.Logger.log_info(f"{args['model_name']}, version {version.name}, runs on {self.predictor.runner}")

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Answers a batch of requests. One with bad input gets an error, and the others their results."""
        try:
            inputs = [self._inputs(request) for request in requests]
            results = iter(self.predictor.predict([each for rows in inputs for each in rows]))
            return [_response([next(results) for _ in rows]) for rows in inputs]
        except PipelineError as error:
            if len(requests) > 1:
                return [response for request in requests for response in self.execute([request])]
            code = backend.TritonError.INVALID_ARG if isinstance(error, InputError) else backend.TritonError.INTERNAL
            return [backend.InferenceResponse(error=backend.TritonError(str(error), code))]

    def finalize(self) -> None:
        """Frees the engine."""
        self.predictor.close()

    def _inputs(self, request: Any) -> list[Any]:
        (tensor,) = request.inputs()
        if tensor.name() == "image":
            return [decode_image(row[0], "The request's image") for row in tensor.as_numpy()]
        try:
            return [tuple(text.decode() for text in row) for row in tensor.as_numpy()]
        except UnicodeDecodeError as error:
            raise InputError("The request's text is not UTF-8. Send it in that encoding.") from error


def _response(results: list[Prediction]) -> Any:
    tensors = [_tensor("result", [json.dumps(result.to_json()).encode() for result in results])]
    if images := [_as_png(result.image) for result in results if isinstance(result, RestoreResult)]:
        tensors.append(_tensor("restored", images))
    return backend.InferenceResponse(tensors)


def _tensor(name: str, rows: list[bytes]) -> Any:
    return backend.Tensor(name, np.array(rows, object).reshape(-1, 1))


def _as_png(pixels: np.ndarray) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()
