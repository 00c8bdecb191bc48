"""Recurrent models for tests."""

import numpy as np

from tests.graphs import Net

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent(op, steps=3, batch=2, size=16, hidden=16, ports=("bias",), batch_first=None, seed=0, **attributes):
    """`ports` are the optional inputs. `batch_first` is "layout", or "transposed" for the same by Transposes."""
    net = Net(seed)
    count, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden

    def weights(*shape):
        return net.const(net.rng.standard_normal((count, *shape)) * 0.5 / np.sqrt(shape[-1] if shape[1:] else 1))

    def entering(name, first, last):
        tensor = net.input(name, (batch, first, last) if batch_first else (first, batch, last))
        return net.op("Transpose", tensor, perm=[1, 0, 2]) if batch_first == "transposed" else tensor

    inputs = [entering("x", steps, size), weights(width, size), weights(width, hidden)]
    inputs.append(weights(2 * width) if "bias" in ports else "")
    inputs.append(net.input("lengths", (batch,), np.int32) if "lengths" in ports else "")
    inputs += [entering(name, count, hidden) if name in ports else "" for name in ("hc" if op == "LSTM" else "h")]
    inputs += [weights(3 * hidden)] if op == "LSTM" and "peepholes" in ports else []
    attributes |= {"layout": 1} if batch_first == "layout" else {}
    for port, result in enumerate(net.op(op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=hidden, **attributes)):
        order = [1, 0, 2] if port else [2, 0, 1, 3]
        net.output(net.op("Transpose", result, perm=order) if batch_first == "transposed" else result)
    return net
