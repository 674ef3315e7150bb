"""The three matrix products of a linear layer, on tiles of registers or by BLAS.

Arrays are flat. Values are [features, lanes], with a lane for each row of a batch, and weights are
[outputs, inputs] as in torch.
"""
