import ast

import onnx

from pipeline.qdq.placement import place
from tests.sources import MODULES


def operator_tables(tree):
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]).endswith(("_OPS", "_NORMS")):
            yield statement.value


def test_every_operator_table_holds_real_operators():
    """It reads the source, since importing every module would need every extra."""
    tables = [table for tree in MODULES.values() for table in operator_tables(tree)]
    operators = {node.value for table in tables for node in ast.walk(table) if isinstance(node, ast.Constant)}
    operators.update(name for table in place.FLOAT_REASONS.values() for name in table)
    assert len(operators) > 70
    assert [name for name in operators if not onnx.defs.has(name)] == []
