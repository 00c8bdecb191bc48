import json
from functools import partial

from pipeline.core.recipe import Recipe
from pipeline.stages import demo


def test_the_demo_passes_a_real_map_gate(tmp_path, monkeypatch):
    # Fewer scenes for speed, and a gate wide enough for their noise.
    monkeypatch.setattr(demo, "write_demo", partial(demo.write_demo, calib=24, val=40))
    report = demo.demo_command(tmp_path, Recipe(backend="simulate", min_retention=0.96))
    metric = report.evaluation.metric
    assert report.passed, report.summary()
    assert (report.evaluation.basis, metric.name) == ("labels", "mAP50-95")
    assert 75 < metric.reference < 90 and metric.candidate != metric.reference
    assert report.quantization.share > 0.9
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "pass"
    assert (tmp_path / "inputs" / "data.yaml").is_file()
