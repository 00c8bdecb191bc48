"""Rewriting the operators that hold matrix products as MatMuls."""

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS
from pipeline.core.graph.operators import COMPOSITE_OPS
from pipeline.qdq.prepare.attention_as_matmuls import rewrite_attention
from pipeline.qdq.prepare.einsum_as_matmul import rewrite_einsum


def as_matmuls(model: Model) -> Model:
    """Returns the model with each Einsum and Attention rewritten, where its form allows that."""
    composite = [node for node in model.nodes if node.op_type in COMPOSITE_OPS and node.domain in STANDARD_DOMAINS]
    if not composite:
        return model
    editor = Editor(model)
    for node in composite:
        (rewrite_einsum if node.op_type == "Einsum" else rewrite_attention)(editor, node)
    return editor.finish()
