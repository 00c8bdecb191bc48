"""What TensorRT fuses behind a layer. Placement keeps Q/DQ out of it, and the estimate counts it as one kernel.

Conv ──┬── Sigmoid ── Mul ──      An epilogue is a run of pointwise nodes with one input and one output.
       └──────────────┘
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from functools import cached_property

from onnx import NodeProto

from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.operators import CONVERSION_OPS, WEIGHTED_OPS
from pipeline.core.graph.traversal import input_dependent, value_reads


class Dataflow:
    """The nodes that read each activation. Q, DQ and Cast count as the tensors that they read."""

    def __init__(self, model: Model) -> None:
        self.model = model
        data = input_dependent(model, value_reads)
        self.source: dict[str, str] = {}
        self.nodes: list[NodeProto] = []
        for node in model.nodes:
            if node.op_type in CONVERSION_OPS:
                self.source[node.output[0]] = self.tensor(node, 0)
            elif not data.isdisjoint(node.output):
                self.nodes.append(node)
        self.outputs = {self.source.get(name, name) for name in model.output_names}
        self.data_ports: dict[str, list[int]] = {}
        self.readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            ports = self.data_ports[node.name] = []
            for port, name in enumerate(node.input[:]):
                if name in data:
                    ports.append(port)
                    self.readers[self.source.get(name, name)].append((node, port))

    def tensor(self, node: NodeProto, port: int) -> str:
        """Returns the tensor that a port reads, seen through Q, DQ and Cast."""
        name = node.input[port]
        return self.source.get(name, name)

    def inputs(self, node: NodeProto) -> list[str]:
        """Returns the activations that a node reads."""
        return [self.tensor(node, port) for port in self.data_ports[node.name]]

    def epilogue(self, first: NodeProto, ops: Container[str], is_free: Callable[[NodeProto], bool]) -> list[NodeProto]:
        """Returns the longest run of free `ops` behind a node, of which nothing outside reads a middle tensor."""
        run: list[NodeProto] = []
        inside, complete = {first.output[0]}, 0
        unread = Counter({first.output[0]: self.reader_count(first.output[0])})

        def fuses(node: NodeProto) -> bool:
            is_local = node.output[0] not in inside and inside.issuperset(self.inputs(node))
            is_bias = node.op_type == "Add" and first.op_type == "MatMul" and not run
            return is_local and (node.op_type in ops or is_bias) and is_free(node)

        def next_to_fuse() -> NodeProto | None:
            for tensor in unread:
                for reader, _ in self.readers[tensor]:
                    if fuses(reader):
                        return reader
            return None

        while node := next_to_fuse():
            run.append(node)
            inside.add(node.output[0])
            unread.subtract(self.inputs(node))
            unread[node.output[0]] = self.reader_count(node.output[0])
            unread = +unread
            if len(unread) == 1:
                complete = len(run)
        return run[:complete]

    def main_port(self, add: NodeProto, ports: list[int]) -> int:
        """Returns the input whose layer runs a residual Add, of those that could: the end of the longer path.

        x ──┬── Conv ── Relu ── Conv ── Add      The upper Conv runs the Add,
            └── Conv ────────────────────┘       and the lower one writes the skip.
        """
        if len(ports) == 1:
            return ports[0]
        return max(ports, key=lambda port: (self._depths[add.input[port]], port))

    @cached_property
    def _depths(self) -> dict[str, int]:
        """The largest number of weighted layers on any path to each tensor."""
        depths: dict[str, int] = defaultdict(int)
        for node in self.model.nodes:
            depth = max((depths[name] for name in reads(node)), default=0) + (node.op_type in WEIGHTED_OPS)
            depths.update(dict.fromkeys(node.output, depth))
        return depths

    def reader_count(self, tensor: str) -> int:
        """Returns how often a tensor is read, by the caller too."""
        return len(self.readers[tensor]) + (tensor in self.outputs)
