import numpy as np
import pytest
import torch

from fedml_ops.model.engines import products
from fedml_ops.model.engines.layouts import Layout
from fedml_ops.model.engines.passes import Linears, Lora
from fedml_ops.model.engines.products import FrozenProduct, cpu_is_x86

int8 = pytest.mark.skipif(not cpu_is_x86(), reason="int8 is for x86 CPUs")


def normal(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_the_gradients_are_those_of_finite_differences(dropout):
    x, a, b, *weights = normal((5, 4), (2, 4), (3, 2), (6, 4), (3, 4), dtype=torch.float64)
    frozen = [FrozenProduct(weight, None, "fp32") for weight in weights]
    layout = Layout(np.array([2, 3]))

    def outputs(x, a, b):
        torch.manual_seed(1)
        return Linears(frozen, {1: Lora("a", "b", a, b)}, 2.0, dropout, layout, None)(x)

    whole = x @ (weights[1] + 2 * b @ a).T
    assert torch.allclose(outputs(x, a, b)[1], whole) == (not dropout)
    assert torch.autograd.gradcheck(outputs, [each.requires_grad_() for each in (x, a, b)])


@int8
def test_no_bit_of_an_int8_product_depends_on_how_many_rows_are_filler():
    x, weight, bias = normal((200, 384), (1000, 384), (1000,))
    frozen = [FrozenProduct(weight, bias, "int8")]
    (whole,) = products.forwards(frozen, x, 200)
    for tokens in range(1, 200, 7):
        assert torch.equal(products.forwards(frozen, x, tokens)[0][:tokens], whole[:tokens])


@int8
def test_int8_takes_each_feature_to_the_nearest_of_its_tokens_steps():
    x = torch.tensor([[127, -127, 0.4, 0.6, -0.6, -100.4, 126.6, 0]]) * torch.tensor([[1], [1e-6]])
    found = FrozenProduct(torch.eye(8), None, "int8").forwards(x) / x[:, :1] * 127
    assert found.numpy() == pytest.approx(np.tile([127, -127, 0, 1, -1, -100, 127, 0], (2, 1)))
