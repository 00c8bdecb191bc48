"""Outputs whose batch axis the exporter squeezed away. It is put back, so that every task reads them as usual."""

from collections.abc import Collection

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.graph.model import Model, TensorSpec
from pipeline.core.samples import Arrays
from pipeline.tasks.images import image_of
from pipeline.tasks.outputs.selections import find_selections


def feed_rows(feed: Arrays) -> int | None:
    """Returns the size of the feed's batch, or None where its inputs show none."""
    image = image_of(feed)
    if image is not None:
        return len(image)
    sizes = {len(array) if array.ndim > 1 else None for array in feed.values()}
    return sizes.pop() if len(sizes) == 1 else None


def find_squeezed(model: Model, outputs: Arrays, feed: Arrays) -> tuple[str, ...]:
    """Returns the outputs that do not start with an axis of 1, although the feed is a batch of one."""
    if feed_rows(feed) != 1:
        return ()
    names = [name for name, array in outputs.items() if array.ndim and len(array) != 1]
    if not names:
        return ()
    selections = find_selections(model)
    return tuple(name for name in names if not (name in selections and selections[name].lists_the_batch))


def unsqueezed(outputs: Arrays, names: Collection[str]) -> Arrays:
    """Returns the outputs with a batch axis before those that are named and lack one."""
    whole = dict(outputs)
    for name in names:
        if name in outputs and len(outputs[name]) != 1:
            whole[name] = outputs[name][None]
    return whole


def unsqueezed_in_graph(model: Model, names: Collection[str], prefix: str) -> Model:
    """Returns the model with a batch axis before these outputs. They keep their names."""
    if not names:
        return model
    nodes, declared = GraphBuilder(model, prefix), []
    for name in names:
        inner, source = nodes.editor.unique_name(f"{name}/squeezed"), model.producer[name]
        nodes.editor.set_output(source.name, list(source.output).index(name), inner)
        for reader in model.consumers(name):
            for port, read in enumerate(reader.input):
                if read == name:
                    nodes.editor.set_input(reader.name, port, inner)
        nodes.editor.add("Unsqueeze", f"{prefix}/Unsqueeze", [inner, nodes.integers([0])], [name])
        spec = model.specs[name]
        declared.append(TensorSpec(name, spec.dtype, spec.shape and (1, *spec.shape)))
    edited = nodes.editor.finish()
    for spec in declared:
        for value in (*edited.proto.graph.output, *edited.proto.graph.value_info):
            if value.name == spec.name:
                value.CopyFrom(spec.value_info())
    return Model(edited.proto, edited.weights, model.label)
