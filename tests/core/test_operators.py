import onnx

from pipeline.core.graph import operators


def test_the_table_holds_only_operators_that_onnx_knows():
    classes = [value for name, value in vars(operators).items() if isinstance(value, tuple) and "DOMAINS" not in name]
    names = set().union(*classes)
    assert len(names) > 70
    assert [name for name in names if not onnx.defs.has(name)] == []
