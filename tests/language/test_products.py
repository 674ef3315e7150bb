import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from corral.language.model import products


@pytest.mark.parametrize("is_amd", [True, False])
@given(st.integers(1, 80), st.integers(1, 40), st.integers(1, 40), st.booleans(), st.booleans())
def test_fast_products_are_a_linear_layers(is_amd, rows, inputs, outputs, has_bias, is_frozen):
    torch.manual_seed(rows)
    layer, x = (
        nn.Linear(inputs, outputs, has_bias),
        torch.randn(rows, 2, inputs).transpose(0, 1).requires_grad_(),
    )
    layer.weight.requires_grad_(not is_frozen)
    leaves = [x, *(own for own in layer.parameters() if own.requires_grad)]

    def results():
        with torch.no_grad():
            alone = layer(x)
        return alone, layer(x), *torch.autograd.grad(layer(x).sin().sum(), leaves)

    with pytest.MonkeyPatch.context() as patch, products.fast_products([layer]):
        patch.setattr(products, "_mkl_is_slow", lambda: is_amd)
        fast = results()
    assert type(layer) is nn.Linear
    torch.testing.assert_close(fast, results(), atol=1e-4, rtol=1e-4)
