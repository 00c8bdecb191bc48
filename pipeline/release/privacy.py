"""What is left out of a release and its exports, since they go to other machines: samples and absolute paths."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from onnx import ModelProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import all_graphs
from pipeline.core.locations import ELSEWHERE, in_every_string, path_remover
from pipeline.verify.report.schema import Report

PUBLIC_OF_A_SAMPLE = ("name", "loss")  # all else is the sample itself, or what the models made of it
FOLDERS_IN_PROSE = re.compile(r"""(?<![^\s"'(=])(?:[A-Za-z]:)?[/\\](?=\S)[^"'\n]*[/\\]""")


def public_report(report: Report, paths: Iterable[Path]) -> Report:
    """Returns the report as its files show it. `paths` are those that the command was given."""
    shorten, values = path_remover(paths), report.model_dump(mode="json")
    for evaluation in filter(None, (values["evaluation"], values["simulation"])):
        evaluation["worst"] = [{key: sample[key] for key in PUBLIC_OF_A_SAMPLE} for sample in evaluation["worst"]]
    for step in filter(None, (values["next_step"], values["follow_up"])):
        step["command"] = shlex.join(map(shorten, shlex.split(step["command"])))  # quoting may split a path
    return Report.model_validate(in_every_string(shorten, values))


def public_model(model: Model) -> Model:
    """Returns the model without the paths that exporters leave: nodes' stack traces, and where it was trained."""
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for graph in all_graphs(proto.graph):
        for node in graph.node:
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
    for described in (proto, proto.graph):
        if described.doc_string:
            described.doc_string = FOLDERS_IN_PROSE.sub(f"{ELSEWHERE}/", described.doc_string)
    for entry in proto.metadata_props:
        if entry.key == "description":
            entry.value = FOLDERS_IN_PROSE.sub(f"{ELSEWHERE}/", entry.value)
    return Model(proto, model.weights, model.label)
