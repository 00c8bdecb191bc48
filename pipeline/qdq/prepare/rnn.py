"""Rewriting LSTM, GRU and RNN as Gemms and gates, so that the Gemms can be quantized.

X ── Gemm(W), all steps at once ──┬───────────────────┬── ...
                                  Add ── gates ── h1   Add ── gates ── h2
              h0 ── Gemm(R) ──────┘               └─ Gemm(R) ──┘
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute, optional_input
from pipeline.core.graph.operators import RECURRENT_OPS
from pipeline.core.plan import Reason

MAX_STEPS = 128  # a chosen bound: the graph, and with it the build time, grows with every unrolled step
W, R, BIAS, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES = range(1, 8)
DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Each activation's parameters with ONNX's defaults; None where runtimes agree on none.
ACTIVATIONS: dict[str, dict[str, float | None]] = {
    "Sigmoid": {},
    "Tanh": {},
    "Relu": {},
    "Softsign": {},
    "Softplus": {},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "ThresholdedRelu": {"alpha": None},
    "Affine": {"alpha": None, "beta": None},
    "ScaledTanh": {"alpha": None, "beta": None},
}
GATES: Reason = ("recurrent", "gates and state of a recurrent layer stay float")
Activation = tuple[str, dict[str, Any]]
State = str | None  # None is all zeros


@dataclass
class Unrolled:
    """A model with its recurrent nodes unrolled, and what placement must know of the new nodes."""

    model: Model
    kept_float: dict[str, Reason] = field(default_factory=dict)
    gemms: list[str] = field(default_factory=list)
    shared_scales: list[list[str]] = field(default_factory=list)  # one Gemm's inputs, over all steps


def unroll(model: Model) -> Unrolled:
    """Unrolls every recurrent node that allows it. The model needs opset 13 or later, and its constants folded."""
    result, unrollable = Unrolled(model), []
    for node in model.nodes:
        if node.op_type not in RECURRENT_OPS or node.domain not in STANDARD_DOMAINS:
            continue
        reason = _why_not_unrollable(model, node)
        if reason:
            result.kept_float[node.name] = "recurrent", reason
        else:
            unrollable.append(node)
    if not unrollable:
        return result
    editor, groups = Editor(model), []
    for node in unrollable:
        groups += _unroll(editor, node)
    result.model = editor.finish()
    operands = set()
    for node in result.model.nodes:
        if node.name in model.node:
            continue
        if node.op_type == "Gemm":
            result.gemms.append(node.name)
            operands.add(node.input[0])
        else:
            result.kept_float[node.name] = GATES
    for group in groups:
        in_use = [name for name in group if name in operands]
        if len(in_use) > 1:
            result.shared_scales.append(in_use)
    return result


def _why_not_unrollable(model: Model, node: NodeProto) -> str | None:
    """Returns why the node cannot be unrolled, or None if it can."""
    weights = (optional_input(node, port) for port in (W, R, BIAS, PEEPHOLES))
    if any(name and name not in model.weights for name in weights):
        return "its weights are not constants"
    steps = _steps(model, node)
    if not steps:
        return "its sequence length is not fixed: export it with a fixed length, or as one streaming step"
    if steps > MAX_STEPS:
        return f"its {steps} steps are more than the {MAX_STEPS} that are unrolled"
    for name, parameters in _activations(node):
        if name not in ACTIVATIONS or None in parameters.values():
            return f"its activation {name} is unknown or lacks a parameter"
    return None


def _steps(model: Model, node: NodeProto) -> int:
    """Returns the sequence's length, or 0 where it is open."""
    return model.specs[node.input[0]].size(attribute(node, "layout", 0))


def _activations(node: NodeProto) -> list[Activation]:
    """Returns the activation functions of all directions. Each takes the next alpha and beta that it needs."""
    spelling = {name.lower(): name for name in ACTIVATIONS}
    given = [name.decode() for name in attribute(node, "activations", [])] or DEFAULT_ACTIVATIONS[node.op_type] * 2
    values = {key: iter(attribute(node, f"activation_{key}", [])) for key in ("alpha", "beta")}
    activations = []
    for name in given:
        name = spelling.get(name.lower(), name)
        parameters = {key: next(values[key], default) for key, default in ACTIVATIONS.get(name, {}).items()}
        activations.append((name, parameters))
    return activations


def _unroll(editor: Editor, node: NodeProto) -> list[list[str]]:
    """Replaces the node, and returns the groups of tensors that are multiplied by the same weights."""
    editor.remove(node.name)
    shared, batch_first = _Builder(editor, node, node.name), attribute(node, "layout", 0)
    x = shared.op("Transpose", node.input[0], perm=[1, 0, 2]) if batch_first else node.input[0]
    rows = shared.reshape(x, -1, editor.weights[node.input[W]].shape[2])
    kind = attribute(node, "direction", "forward")
    names = ("forward", "reverse") if kind == "bidirectional" else (kind,)
    directions = [_Direction(editor, node, index, name) for index, name in enumerate(names)]
    results = [direction.run(rows) for direction in directions]
    for port, (output, *parts) in enumerate(zip(node.output, *results, strict=False)):
        if not output:
            continue
        # Y is [steps, directions, batch, hidden]. A last state lacks the first axis.
        direction_axis, batch_first_order = (0, [1, 0, 2]) if port else (1, [2, 0, 1, 3])
        joined = shared.op("Concat", *parts, axis=direction_axis) if len(parts) > 1 else parts[0]
        if batch_first:
            editor.add("Transpose", f"{node.name}/output{port}", [joined], [output], perm=batch_first_order)
        else:
            editor.add("Identity", f"{node.name}/output{port}", [joined], [output])
    groups: list[list[str]] = []
    for direction in directions:
        groups += direction.operands.values()
    return groups


class _Builder:
    """Adds nodes under one name prefix, and each constant once."""

    def __init__(self, editor: Editor, node: NodeProto, prefix: str) -> None:
        self.editor, self.node, self.prefix = editor, node, prefix
        self._constants: dict[str, str] = {}

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node and returns its output."""
        return self.editor.add(kind, f"{self.prefix}/{kind}", inputs, **attributes)

    def constant(self, key: str, values: Any) -> str:
        """Returns the constant with this key, adding it on first use."""
        if key not in self._constants:
            self._constants[key] = self.editor.constant(f"{self.node.name}/{key}", values)
        return self._constants[key]

    def number(self, value: float) -> str:
        """Returns a scalar constant of the weights' type."""
        return self.constant(f"number {value}", np.array(value, self.editor.weights[self.node.input[W]].dtype))

    def ints(self, values: Any) -> str:
        """Returns an int64 constant."""
        return self.constant(f"integers {values}", np.array(values, np.int64))

    def reshape(self, tensor: str, *shape: int) -> str:
        """Adds a Reshape and returns its output."""
        return self.op("Reshape", tensor, self.ints(shape))

    def split(self, tensor: str, *sizes: int) -> list[str]:
        """Adds a Split along axis 1 and returns its outputs."""
        outputs = [self.editor.unique_name(f"{self.prefix}/gate{index}") for index in range(len(sizes))]
        self.editor.add("Split", f"{self.prefix}/Split", [tensor, self.ints(sizes)], outputs, axis=1)
        return outputs

    def plus(self, tensor: str, other: State) -> str:
        """Returns the sum, with no Add if `other` is all zeros."""
        return tensor if other is None else self.op("Add", tensor, other)

    def times(self, tensor: State, other: State) -> State:
        """Returns the element-wise product, with no Mul if either is all zeros."""
        return None if tensor is None or other is None else self.op("Mul", tensor, other)


class _Direction(_Builder):
    """Unrolls one direction of a recurrent node."""

    def __init__(self, editor: Editor, node: NodeProto, index: int, name: str) -> None:
        super().__init__(editor, node, f"{node.name}/{name}")
        self.index, self.reverse, self.steps = index, name == "reverse", _steps(editor.model, node)
        self.operands: dict[str, list[str]] = defaultdict(list)
        self.recurrence = editor.weights[node.input[R]][index]
        self.width, self.hidden = self.recurrence.shape
        self.biases = self._direction_weights(BIAS, 2 * self.width).reshape(2, -1)
        self.peepholes = self._direction_weights(PEEPHOLES, 3 * self.hidden).reshape(3, -1)
        self.linear_before_reset = bool(attribute(node, "linear_before_reset", 0))
        count = len(DEFAULT_ACTIVATIONS[node.op_type])
        self.activations = _activations(node)[index * count :]

    def run(self, rows: str) -> tuple[str, ...]:
        """Returns Y, the last hidden state and any last cell state, each with an axis for this direction."""
        projected, prefix = self._project(rows), self.prefix
        state_ports = (INITIAL_H, INITIAL_C) if self.node.op_type == "LSTM" else (INITIAL_H,)
        states = [self._initial(port) for port in state_ports]
        cell = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[self.node.op_type]
        results = [""] * self.steps
        for step in sorted(range(self.steps), reverse=self.reverse):
            self.prefix = f"{prefix}/step{step}"
            updated = cell(self.op("Gather", projected, self.ints(step), axis=0), states)
            mask = self._sequence_mask(step)
            results[step] = self._select(mask, updated[0], None)
            states = [self._select(mask, new, old) for new, old in zip(updated, states, strict=True)]
        self.prefix = prefix
        sequence = self.op("Concat", *results, axis=0) if self.steps > 1 else results[0]
        started = self._sequence_mask(0)
        finals = (self.reshape(self._select(started, state or "", None), 1, -1, self.hidden) for state in states)
        return self.reshape(sequence, self.steps, 1, -1, self.hidden), *finals

    def _direction_weights(self, port: int, size: int) -> np.ndarray:
        name = optional_input(self.node, port)
        return self.editor.weights[name][self.index] if name else np.zeros(size, self.recurrence.dtype)

    def _project(self, rows: str) -> str:
        """Adds the input Gemm for all steps. It takes both biases, except the one a GRU adds before its reset gate."""
        outer = self.width - self.hidden * self.linear_before_reset
        bias = self.biases[0] + np.pad(self.biases[1, :outer], (0, self.width - outer))
        constants = self.constant("W", self._direction_weights(W, 0)), self.constant("B", bias)
        projected = self.editor.add("Gemm", f"{self.prefix}/input", [rows, *constants], transB=1)
        return self.reshape(projected, self.steps, -1, self.width)

    def _recurrent_gemm(self, state: State, part: str = "R", rows: slice = slice(None), bias: State = None) -> State:
        if state is None:
            return bias
        self.operands[part].append(state)
        inputs = [state, self.constant(part, self.recurrence[rows]), *filter(None, [bias])]
        return self.editor.add("Gemm", f"{self.prefix}/{part}", inputs, transB=1)

    def _initial(self, port: int) -> State:
        name = optional_input(self.node, port)
        if not name or (name in self.editor.weights and not self.editor.weights[name].any()):
            return None
        return self.op("Gather", name, self.ints(self.index), axis=attribute(self.node, "layout", 0))

    def _sequence_mask(self, step: int) -> str | None:
        """Returns the mask of the sequences that are longer than `step`; None if all are."""
        name = optional_input(self.node, LENGTHS)
        if not name or (name in self.editor.weights and (self.editor.weights[name] > step).all()):
            return None
        return self.op("Greater", self.reshape(name, -1, 1), self.constant(f"step {step}", np.array(step, np.int32)))

    def _select(self, mask: str | None, new: str, old: State) -> str:
        return new if mask is None else self.op("Where", mask, new, old or self.number(0))

    def _gate(self, which: int, tensor: str) -> str:
        limit = attribute(self.node, "clip")
        if limit is not None:
            tensor = self.op("Clip", tensor, self.number(-limit), self.number(limit))
        return self._activate(which, tensor)

    def _activate(self, which: int, tensor: str) -> str:
        name, parameters = self.activations[which]
        if name not in ("Affine", "ScaledTanh"):
            return self.op(name, tensor, **parameters)
        alpha, beta = self.number(parameters["alpha"]), self.number(parameters["beta"])
        if name == "Affine":
            return self.op("Add", self.op("Mul", tensor, alpha), beta)
        return self.op("Mul", self.op("Tanh", self.op("Mul", tensor, beta)), alpha)

    def _rnn(self, x: str, states: list[State]) -> list[str]:
        return [self._gate(0, self.plus(x, self._recurrent_gemm(states[0])))]

    def _gru(self, x: str, states: list[State]) -> list[str]:
        [h], size = states, self.hidden
        gates, candidate = self.split(x, 2 * size, size)
        gates = self._gate(0, self.plus(gates, self._recurrent_gemm(h, "R", slice(2 * size))))
        update, reset = self.split(gates, size, size)
        last = slice(2 * size, None)
        if self.linear_before_reset:
            carried = self.times(reset, self._recurrent_gemm(h, "Rh", last, self.constant("Rbh", self.biases[1, last])))
        else:
            carried = self._recurrent_gemm(self.times(reset, h), "Rh", last)
        candidate = self._gate(1, self.plus(candidate, carried))
        from_candidate = self.op("Mul", self.op("Sub", self.number(1), update), candidate)
        return [self.plus(from_candidate, self.times(update, h))]

    def _lstm(self, x: str, states: list[State]) -> list[str]:
        h, c = states
        input_gate, output_gate, forget_gate, candidate = self.split(
            self.plus(x, self._recurrent_gemm(h)), *[self.hidden] * 4
        )
        input_gate = self._gate(0, self.plus(input_gate, self._peephole(0, c)))
        if attribute(self.node, "input_forget", 0):
            forget_gate = self.op("Sub", self.number(1), input_gate)
        else:
            forget_gate = self._gate(0, self.plus(forget_gate, self._peephole(2, c)))
        c = self.plus(self.op("Mul", input_gate, self._gate(1, candidate)), self.times(forget_gate, c))
        output_gate = self._gate(0, self.plus(output_gate, self._peephole(1, c)))
        return [self.op("Mul", output_gate, self._activate(2, c)), c]

    def _peephole(self, gate: int, cell: State) -> State:
        weights = self.peepholes[gate]
        return self.times(cell, self.constant(f"P{gate}", weights)) if weights.any() else None
