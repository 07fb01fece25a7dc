import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from kleash.models.checks import UnsuitedError
from kleash.models.cpu import matmul
from kleash.models.products import CPU_BF16, check_product, use_fastest_products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("vectors", ["avx2", "avx512"])
def test_the_fast_linear_layer_equals_the_plain_one_in_outputs_and_gradients(rows, frozen, vectors, monkeypatch):
    monkeypatch.setattr(matmul, "amd_vectors", lambda: vectors)
    monkeypatch.setattr(matmul, "_VOCABULARY", 500)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(300, 500), Conv1D(400, 500), nn.Linear(400, 350, bias=False))
    plain[1].requires_grad_(not frozen)
    use_fastest_products(fast := copy.deepcopy(plain))
    assert all("forward" in vars(layer) for layer in fast)
    inputs = torch.randn(1, rows, 300, requires_grad=True)

    def results(model):
        outputs = model(inputs)
        leaves = [inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        return outputs, torch.autograd.grad(outputs.square().sum() + outputs.sum(), leaves)

    torch.testing.assert_close(results(fast), results(plain), atol=1e-4, rtol=1e-4)


def test_a_product_of_bf16_factors_keeps_more_than_bf16s_digits():
    check_product(CPU_BF16, torch.device("cpu"))
    with pytest.raises(UnsuitedError):
        check_product(CPU_BF16._replace(multiply=lambda left, right: left @ right.T), torch.device("cpu"))
