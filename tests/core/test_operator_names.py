import importlib
import pkgutil

import onnx

import pipeline.qdq
from pipeline.core import cost, plan
from pipeline.qdq import place


def test_every_operator_table_holds_real_operators():
    own = ("eligibility", "fold", "half", "place", "regions", "tail")
    modules = [cost, plan]
    modules += [
        importlib.import_module(f"pipeline.qdq.{m.name}")
        for m in pkgutil.iter_modules(pipeline.qdq.__path__)
        if m.name in own
    ]
    tables = [table for module in modules for name, table in vars(module).items() if name.endswith(("_OPS", "_NORMS"))]
    names = {name for table in (*tables, *place.FLOAT_REASONS.values()) for name in table}
    assert len(names) > 40
    assert [name for name in names if not onnx.defs.has(name)] == []
