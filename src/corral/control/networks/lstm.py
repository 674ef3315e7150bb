"""The recurrent layer of a policy."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence


class OptionalLSTM(nn.Module):
    """An LSTM, whose state is a row of its hidden and its cell values. Without a size, that row is empty."""

    def __init__(self, inputs: int, size: int | None) -> None:
        super().__init__()
        self.outputs = size or inputs
        self.width = 2 * (size or 0)
        self.lstm = nn.LSTM(inputs, size) if size else None
        if self.lstm:
            from_inputs, from_hidden, *biases = self.lstm.all_weights[0]
            nn.init.orthogonal_(from_inputs)
            nn.init.orthogonal_(from_hidden)
            for bias in biases:
                nn.init.zeros_(bias)
            nn.init.ones_(biases[0].chunk(4)[1].detach())  # The forget gate starts by remembering.

    def train(self, mode: bool = True) -> Self:
        """cuDNN has no backward pass in eval mode. Without dropout, the mode changes nothing else."""
        super().train(mode)
        if self.lstm:
            self.lstm.train()
        return self

    def forward(self, inputs: Tensor, states: Tensor, follows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each row's output, and the state after each sequence.

        A row starts a sequence from its own entry of `states`, unless it `follows` the row before it.
        """
        if self.lstm is None:
            return inputs, states
        if follows is None:  # For one step, a cell is several times faster than the module.
            hidden, cell = torch.lstm_cell(inputs, states.chunk(2, 1), *self.lstm.all_weights[0])
            return hidden, torch.cat([hidden, cell], 1)
        starts = (~follows).nonzero()[:, 0]
        rows = torch.arange(len(inputs), device=inputs.device).tensor_split(starts[1:].tolist())
        order = pack_sequence(list(rows), enforce_sorted=False)
        first = tuple(part.contiguous() for part in states[starts][None].chunk(2, 2))
        outputs, last = self.lstm(order._replace(data=inputs[order.data]), first)
        return outputs.data[order.data.argsort()], torch.cat(last, 2)[0]
