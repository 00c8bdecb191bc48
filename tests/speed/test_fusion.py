import pytest

from pipeline.speed.fusion import GENERATIONS, FusedGraph
from tests.graphs import Net
from tests.quantizing import placed


@pytest.mark.parametrize("skip_first", [False, True])
def test_the_estimate_fuses_a_residual_add_where_placement_does(skip_first):
    net = Net()
    x = net.input()
    if skip_first:
        short, long = net.conv(x, k=1), net.conv(net.block(x))
    else:
        long, short = net.conv(net.block(x)), net.conv(x, k=1)
    net.output(net.block(net.op("Add", long, short)))
    model = net.model()
    graph = FusedGraph(model, model.specs, GENERATIONS["10"])
    fused = graph.group_of["add0"]
    assert fused.name == placed(net).nodes["add0"].group == model.producer[long].name
    assert graph.groups.index(graph.writer[short]) < graph.groups.index(fused)
