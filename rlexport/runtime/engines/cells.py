"""ONNX's LSTM, GRU and RNN, written once in terms of an engine's simpler operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlexport.runtime.engines.program import Operators

Tensor = Any
Activation = Callable[[Tensor], Tensor]
# Takes the input's share of the gates, the state, and what is fixed for a direction; gives the next state.
Cell = Callable[..., list[Tensor]]

# How many of alpha and beta an activation takes.
_PARAMETERS = {"LeakyRelu": 1, "Elu": 1, "HardSigmoid": 2}


class Cells:
    def __init__(self, operators: Operators, zeros_like: Activation) -> None:
        self._ops, self._zeros_like = operators, zeros_like

    def lstm(
        self, x: Tensor, w: Tensor, r: Tensor, bias: Tensor = None, lengths: Tensor = None, h: Tensor = None,
        c: Tensor = None, peepholes: Tensor = None, *, input_forget: int = 0, **shared: Any,
    ) -> list[Tensor]:  # fmt: skip
        def cell(given: Tensor, state: list[Tensor], way: int, acts: Sequence[Activation]) -> list[Tensor]:
            hidden, memory = state
            input_, output, forget, candidate = _parts(given + self._linear(hidden, r, bias, way, 1), 4)
            if peepholes is not None:
                peep_in, peep_out, peep_forget = _parts(peepholes[way : way + 1], 3)
                input_, forget = input_ + peep_in * memory, forget + peep_forget * memory
            input_ = acts[0](input_)
            memory = (1 - input_ if input_forget else acts[0](forget)) * memory + input_ * acts[1](candidate)
            output = output if peepholes is None else output + peep_out * memory
            return [acts[0](output) * acts[2](memory), memory]

        return self._unroll(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, bias, lengths, [h, c], **shared)

    def gru(
        self, x: Tensor, w: Tensor, r: Tensor, bias: Tensor = None, lengths: Tensor = None, h: Tensor = None,
        *, linear_before_reset: int = 0, **shared: Any,
    ) -> list[Tensor]:  # fmt: skip
        def cell(given: Tensor, state: list[Tensor], way: int, acts: Sequence[Activation]) -> list[Tensor]:
            new, old = _parts(given, 3), _parts(self._linear(state[0], r, bias, way, 1), 3)
            update, reset = acts[0](new[0] + old[0]), acts[0](new[1] + old[1])
            if linear_before_reset:
                recalled = reset * old[2]
            else:
                recalled = _parts(self._linear(reset * state[0], r, bias, way, 1), 3)[2]
            return [(1 - update) * acts[1](new[2] + recalled) + update * state[0]]

        return self._unroll(cell, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, [h], **shared)

    def rnn(
        self, x: Tensor, w: Tensor, r: Tensor, bias: Tensor = None, lengths: Tensor = None, h: Tensor = None,
        **shared: Any,
    ) -> list[Tensor]:  # fmt: skip
        def cell(given: Tensor, state: list[Tensor], way: int, acts: Sequence[Activation]) -> list[Tensor]:
            return [acts[0](given + self._linear(state[0], r, bias, way, 1))]

        return self._unroll(cell, ["Tanh"], x, w, r, bias, lengths, [h], **shared)

    def _unroll(
        self, cell: Cell, usual: list[str], x: Tensor, w: Tensor, r: Tensor, bias: Tensor, lengths: Tensor,
        initial: list[Tensor], *, direction: str = "forward", hidden_size: int = 0, layout: int = 0,
        activations: list[str] | None = None, **tuning: Any,
    ) -> list[Tensor]:  # fmt: skip
        transpose, where = self._ops["Transpose"], self._ops["Where"]
        if layout:
            x, *initial = (
                None if item is None else transpose(item, perm=[1, 0, 2]) for item in (x, *initial)
            )
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        acts = self._activations(activations or usual * len(backwards), len(usual), **tuning)
        sequences, finals = [], []
        for way, backward in enumerate(backwards):
            given = [self._linear(x[time], w, bias, way, 0) for time in range(x.shape[0])]
            zeros = self._zeros_like(given[0][:, : hidden_size or r.shape[2]])
            state = [zeros if item is None else item[way] for item in initial]
            outputs = [zeros] * len(given)
            for time in range(len(given))[:: -1 if backward else 1]:
                new = cell(given[time], state, way, acts[way * len(usual) :])
                outputs[time] = new[0]
                if lengths is not None:
                    alive = (lengths > time)[:, None]
                    outputs[time] = where(alive, new[0], zeros)
                    new = [where(alive, *pair) for pair in zip(new, state, strict=True)]
                state = new
            sequences.append(self._stack(outputs, layout))
            finals.append(state)
        ends = [self._stack(ways, layout) for ways in zip(*finals, strict=True)]
        return [self._stack(sequences, layout + 1), *ends]

    def _activations(
        self, names: list[str], per_way: int, *, clip: float | None = None,
        activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    ) -> list[Activation]:  # fmt: skip
        by_lower = {name.lower(): name for name in self._ops}
        supplies = [("alpha", list(activation_alpha)), ("beta", list(activation_beta))]
        acts: list[Activation] = []
        for at, given in enumerate(names):
            name = by_lower[given.lower()]
            values = {key: supply.pop(0) for key, supply in supplies[: _PARAMETERS.get(name, 0)] if supply}
            act = partial(self._ops[name], **values)
            # The third activation is the LSTM's on its memory, which is not clipped.
            acts.append(act if clip is None or at % per_way == 2 else partial(self._clipped, act, clip))
        return acts

    def _clipped(self, act: Activation, limit: float, x: Tensor) -> Tensor:
        return act(self._ops["Clip"](x, -limit, limit))

    def _linear(self, x: Tensor, kernels: Tensor, bias: Tensor, way: int, half: int) -> Tensor:
        """Apply one of a cell's two linear maps.

        The first half of the bias is the input's, and the second the state's.
        """
        offset = None if bias is None else _parts(bias[way : way + 1], 2)[half]
        return self._ops["Gemm"](x, kernels[way], offset, transB=1)

    def _stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self._ops["Concat"](*(self._ops["Unsqueeze"](part, [axis]) for part in parts), axis=axis)


def _parts(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [x[:, at * width : (at + 1) * width] for at in range(count)]
