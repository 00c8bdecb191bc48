"""Names of open axes. TensorRT takes axes of one name as equal, and some exporters give every open axis the same."""

import re

from pipeline.core.graph.model import Model

PLACEHOLDER = re.compile(r"[\W\d_]*|none|null|unk|unknown|dyn|dynamic|any", re.IGNORECASE)


def meaningless_names(model: Model) -> set[str]:
    """Returns the axis names that promise no equal sizes: "?" and the like, and one for a batch and its own length."""
    found = set()
    for spec in model.inputs:
        shape = spec.shape or ()
        for axis, dim in enumerate(shape):
            if isinstance(dim, str) and (PLACEHOLDER.fullmatch(dim) or (axis and dim == shape[0])):
                found.add(dim)
    return found


def with_independent_axes(model: Model) -> Model:
    """Returns the model without the names that would tie axes wrongly, or itself if it has none.

    A name that occurs twice in one input goes too: an image's height and width often share one.
    """
    names = meaningless_names(model)
    for spec in model.inputs:
        shape = spec.shape or ()
        names.update(dim for dim in shape if isinstance(dim, str) and shape.count(dim) > 1)
    if not names:
        return model
    proto = model.copy_proto()
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in names:
                axis.ClearField("dim_param")
    return Model(proto, model.weights, model.label)
