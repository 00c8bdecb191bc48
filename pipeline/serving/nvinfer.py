"""A config for DeepStream's nvinfer, with DeepStream-Yolo's parser."""

import configparser
import io
from dataclasses import replace

from pipeline.core.errors import InputError
from pipeline.data.preprocess import Preprocessing
from pipeline.serving.labels_file import LABELS
from pipeline.tasks.detection.boxes import NMS_IOU
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import MAX_DETECTIONS
from pipeline.tasks.detection.head import FinalHead

NVINFER_CONFIG, ONNX_FILE, ENGINE_FILE = "config_infer_primary.txt", "model.onnx", "model.engine"
PARSER_LIBRARY = "nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so"
COLOR_FORMATS = {"rgb": 0, "bgr": 1, "gray": 2}
# maintain-aspect-ratio and symmetric-padding
SCALINGS = {"letterbox": (1, 1), "top-left": (1, 0), "stretch": (0, 0)}
NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2, "fp8": 2}  # nvinfer has none for FP8
DETECTOR, FULL_FRAMES, BILINEAR, WITH_NMS, WITHOUT_NMS = 0, 1, 1, 2, 4


def as_nvinfer_prepares(preprocessing: Preprocessing | None) -> Preprocessing:
    """Returns the preprocessing as nvinfer does it, which pads with black. Raises InputError if it cannot."""
    if preprocessing is None:
        raise InputError(
            "The release was not verified on images, so its preprocessing is unknown. Verify it on images."
        )
    limits = {
        f"cannot do --resize {preprocessing.resize}": preprocessing.resize not in SCALINGS,
        "has one scale for all channels, and --std differs among them": len(set(preprocessing.std)) > 1,
        f"feeds FP32, and the input is {preprocessing.dtype}": preprocessing.dtype != "float32",
        "is set up here for NCHW only": preprocessing.layout != "NCHW",
        "fills only the image input": bool(preprocessing.side_inputs),
    }
    if broken := [text for text, applies in limits.items() if applies]:
        raise InputError(f"nvinfer {broken[0]}. Move that into the model or change it, and run the job again.")
    return replace(preprocessing, pad=0)


def nvinfer_config(preprocessing: Preprocessing, task: Detect, classes: int, batch: int, precision: str) -> str:
    """Returns the config's text. nvinfer computes net-scale-factor * (pixel - offset)."""
    keeps_ratio, is_centred = SCALINGS[preprocessing.resize]
    sides = (preprocessing.height, preprocessing.width)
    config = configparser.ConfigParser(interpolation=None)
    settings = {
        "gie-unique-id": 1,
        "onnx-file": ONNX_FILE,
        "model-engine-file": ENGINE_FILE,
        "labelfile-path": LABELS,
        "batch-size": batch,
        "network-mode": NETWORK_MODES[precision],
        "network-type": DETECTOR,
        "process-mode": FULL_FRAMES,
        "infer-dims": ";".join(map(str, (len(preprocessing.mean), *sides))),
        "model-color-format": COLOR_FORMATS[preprocessing.channel_order],
        "net-scale-factor": 1 / (preprocessing.divisor * preprocessing.std[0]),
        "offsets": ";".join(str(mean * preprocessing.divisor) for mean in preprocessing.mean),
        "maintain-aspect-ratio": keeps_ratio,
        "symmetric-padding": is_centred,
        "scaling-filter": BILINEAR,
        "num-detected-classes": classes,
        "cluster-mode": WITHOUT_NMS if isinstance(task.head, FinalHead) else WITH_NMS,
        "parse-bbox-func-name": "NvDsInferParseYolo",
        "custom-lib-path": PARSER_LIBRARY,
    }
    thresholds = {"pre-cluster-threshold": task.conf, "nms-iou-threshold": NMS_IOU, "topk": MAX_DETECTIONS}
    config.read_dict({"property": settings, "class-attrs-all": thresholds})
    text = io.StringIO()
    config.write(text, space_around_delimiters=False)
    return text.getvalue()
