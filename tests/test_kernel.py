"""The matrix kernel that a run selects keeps float32's precision, on whatever machine runs this."""

import pytest
import torch
from helpers import BASE_FLAGS

import td3_continuous as td3


def compute_linear_and_gradients(inputs, output_gradient):
    output = torch.nn.functional.linear(*inputs)
    return [output, *torch.autograd.grad(output, inputs, output_gradient.to(output))]


@pytest.mark.parametrize("sizes", [(256, 256, 256), (256, 14, 256), (256, 256, 1), (1, 256, 256), (2560, 1024, 1024)])
def test_matmul_and_gradients_keep_float32_precision(sizes):
    row_count, input_size, output_size = sizes
    shapes = [(row_count, input_size), (output_size, input_size), (output_size,)]
    float32_inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in float32_inputs]
    output_gradient = torch.randn(row_count, output_size)
    with td3.configure_process(td3.Args(**BASE_FLAGS)):
        results = compute_linear_and_gradients(float32_inputs, output_gradient)
    for actual, expected in zip(results, compute_linear_and_gradients(float64_inputs, output_gradient), strict=True):
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()  # bfloat16 gives about 3e-3


@pytest.mark.parametrize(
    ("features", "precision"),
    [("sse4a", "none"), ("sse4a avx512_vp2intersect", "bf16"), ("sse4a avx512_vp2intersect amx_bf16", "none")],
    ids=["before Zen 5", "Zen 5", "with AMX"],
)
def test_onednn_is_selected_only_on_zen_5_and_only_during_a_run(features, precision, monkeypatch):
    capabilities = {name: name in features for name in ("sse4a", "avx512_vp2intersect", "amx_bf16")}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with td3.configure_process(td3.Args(**BASE_FLAGS)):
        assert torch.backends.mkldnn.matmul.fp32_precision == precision
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
