"""The folder from which DeepStream's nvinfer serves a detector: config, labels, parser and the model to build."""

import configparser
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import hash_file, read_record, write_atomic
from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.output_folder import with_data_files
from pipeline.data.preprocess import NVINFER_PAD, Preprocessing
from pipeline.release.acceptance import record_path
from pipeline.release.export_folder import ExportFolder
from pipeline.serving.build_script import BUILD_SCRIPT, build_script
from pipeline.serving.server_model import LABELS, ServerModel, labels_text
from pipeline.tasks.detection.boxes import NMS_IOU
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.detection.frames import MAX_DETECTIONS
from pipeline.tasks.detection.head import FinalHead, Head
from pipeline.tasks.detection.layouts.deepstream import BestClassHead
from pipeline.tasks.detection.layouts.rows import RowsHead
from pipeline.tasks.outputs.squeezed import unsqueezed_in_graph

NVINFER_CONFIG, ENGINE_FILE = "config_infer_primary.txt", "model.engine"
PARSER_LIBRARY = "libparser.so"
ONNX_FILE, PARSER_SOURCE = "model.onnx", "nvinfer_parser.cpp"
NVINFER_SETTINGS = (NVINFER_CONFIG, LABELS)
COMPILING = f"""# The parser is compiled against this machine's DeepStream, whose structures differ between versions.
"${{CXX:-c++}}" -std=c++17 -O2 -shared -fPIC "$here/{PARSER_SOURCE}" -o "$here/{PARSER_LIBRARY}" \\
    -I"${{DEEPSTREAM:-/opt/nvidia/deepstream/deepstream}}/sources/includes" -I"${{CUDA_HOME:-/usr/local/cuda}}/include"
"""
COLOR_FORMATS = {"rgb": 0, "bgr": 1, "gray": 2}
# maintain-aspect-ratio and symmetric-padding
SCALINGS = {"letterbox": (1, 1), "top-left": (1, 0), "stretch": (0, 0)}
DETECTOR, INSTANCE_MASKS, FULL_FRAMES, BILINEAR, WITH_NMS, WITHOUT_NMS = 0, 3, 1, 1, 2, 4
REMARK = """\
# There is no onnx-file, so nvinfer stops where it cannot load the engine that build_engine.sh has checked.
# With one, it would build its own, unchecked and in other types than those that were gated.
"""


def stage_deepstream(server: ServerModel, task: Detect, staged: Path) -> None:
    """Writes the folder's files. `task` reads the server's model."""
    deployment = server.deployment
    assert deployment.preprocessing is not None
    names = deployment.classes or list(map(str, range(task.classes or 0)))
    if not names:
        raise InputError("The release names no classes, and DeepStream needs their number. Give --classes FILE.")
    (bounds,) = deployment.whole_profiles()[0].values()
    write_atomic(staged / LABELS, labels_text(names, ";", "DeepStream"))
    write_atomic(staged / NVINFER_CONFIG, nvinfer_config(deployment.preprocessing, task, len(names), bounds.max[0]))
    shutil.copyfile(Path(__file__).with_name(PARSER_SOURCE), staged / PARSER_SOURCE)
    server.save(staged, ONNX_FILE, ENGINE_FILE)
    write_atomic(staged / BUILD_SCRIPT, build_script(server, ONNX_FILE, COMPILING))


def stale_files(home: ExportFolder, staged: Path) -> list[Path]:
    """Returns what `accept` built from the folder's earlier model. Any other engine there is the user's to remove."""
    engine = home.path / ENGINE_FILE
    models = [name for name in with_data_files(ONNX_FILE) if (staged / name).is_file()]
    if not engine.is_file() or all(home.record.files.get(name) == hash_file(staged / name) for name in models):
        return []
    if read_record(record_path(engine)).get("engine_sha256") == hash_file(engine):
        return [engine, record_path(engine)]
    raise InputError(f"{engine} would be served in place of this export. Remove it, or choose another --out.")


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
    return replace(preprocessing, pad=NVINFER_PAD)


def nvinfer_config(preprocessing: Preprocessing, task: Detect, classes: int, batch: int) -> str:
    """Returns the config's text. nvinfer computes net-scale-factor * (pixel - offset)."""
    keeps_ratio, is_centred = SCALINGS[preprocessing.resize]
    sides = (preprocessing.height, preprocessing.width)
    config = configparser.ConfigParser(interpolation=None)
    settings = {
        "gie-unique-id": 1,
        "model-engine-file": ENGINE_FILE,
        "labelfile-path": LABELS,
        "batch-size": batch,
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
        "crop-objects-to-roi-boundary": 1,  # or nvinfer drops each box that reaches below the frame
        "custom-lib-path": PARSER_LIBRARY,
    }
    if task.name == "segment":
        settings["network-type"], settings["parse-bbox-instance-mask-func-name"] = INSTANCE_MASKS, "ParseMasks"
        settings["output-instance-mask"], settings["segmentation-threshold"] = 1, 0.5
    else:
        settings["network-type"], settings["parse-bbox-func-name"] = DETECTOR, "ParseBoxes"
    # topk counts for each class. So it keeps all of an image's best that the gate counted, and in a crowd some more.
    thresholds = {"pre-cluster-threshold": task.conf, "nms-iou-threshold": NMS_IOU, "topk": MAX_DETECTIONS}
    config.read_dict({"property": settings, "class-attrs-all": thresholds})
    text = io.StringIO()
    config.write(text, space_around_delimiters=False)
    return REMARK + text.getvalue()


def with_parser_output(model: Model, task: Detect, input_size: tuple[int, int]) -> tuple[Model, Detect]:
    """Returns the model with its layout's decoding appended, and the task that reads it. A row keeps its best class."""
    model, task = unsqueezed_in_graph(model, task.squeezed, "parser"), replace(task, squeezed=())
    nodes, prototypes = GraphBuilder(model, "parser"), task.head.prototypes
    boxes, scores, classes, extras = task.head.decode(nodes, input_size).with_best_class(nodes)
    name = nodes.editor.unique_name("output")
    if prototypes and task.name == "segment":
        exported = nodes.finish({name: nodes.join(boxes, scores, str(classes), str(extras)), prototypes: prototypes})
    else:
        exported, prototypes = nodes.finish({name: nodes.join(boxes, scores, str(classes))}), None
    axes = ("batch", "rows", "columns" if prototypes else 6)
    inferred = exported.specs[name].shape or axes
    shape = tuple(size if isinstance(size, int) else axis for size, axis in zip(inferred, axes, strict=True))
    exported.proto.graph.output[0].CopyFrom(TensorSpec(name, np.dtype(np.float32), shape).value_info())

    head: Head = BestClassHead(boxes=name, scores=name, labels=name)
    if isinstance(task.head, FinalHead):
        head = RowsHead(boxes=name, scores=name, prototypes=prototypes)
    return Model(exported.proto, exported.weights, model.label), replace(task, head=head)
