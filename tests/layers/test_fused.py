import pytest
import torch
from safetensors.torch import load_file

import quantscope as qs
from support import MODES, assert_product, expected, fixture, max_error

each_mode = pytest.mark.parametrize("mode", MODES)


def load(name, parent, parts, mode, **options):
    return [
        qs.load_layer(fixture(name), f"{parent}.{part}_proj", dequant=mode, dtype=torch.float32, **options)
        for part in parts
    ]


@each_mode
@pytest.mark.parametrize(
    ("name", "multiplies"),
    [
        ("quark-mxfp4-w4a4", 1),
        ("ct-fp8-static-kv", 3),  # a scale for each tensor
        ("gptq-4bit-g32-actorder", 1),  # one input, so one order
        ("ct-nvfp4", 1),
        ("ct-w4a16-asym-actorder", 1),
        ("quark-fp8-static-kv", 3),
    ],
)
def test_each_part_keeps_its_own_scales(name, multiplies, mode):
    layers, x = load(name, "model.layers.0.self_attn", "qkv", mode), torch.randn(2, 5, 128)
    fused = qs.FusedQuantLinear(layers)
    assert len(fused.parts) == multiplies
    qs.set_dequant(fused, "unfused")
    qs.set_dequant(fused, mode)
    torch.compiler.reset()
    for outputs in (fused(x), torch.compile(fused, fullgraph=True, backend="aot_eager")(x)):
        for y, layer in zip(outputs, load(name, "model.layers.0.self_attn", "qkv", mode), strict=True):
            assert max_error(y, layer(x)) <= 1e-6


@pytest.mark.parametrize("differs", ["global scale", "scheme", "activations", "bias", "zero points"])
def test_gate_and_up_that_differ_are_not_merged(differs):
    scheme = "nvfp4" if differs == "global scale" else "int4"
    gate = qs.QuantLinear(qs.quantize(torch.randn(8, 128), scheme))
    weight = qs.quantize(
        9 * torch.randn(8, 128), "int8" if differs == "scheme" else scheme, symmetric=differs != "zero points"
    )
    up = qs.QuantLinear(
        weight, torch.ones(8) if differs == "bias" else None, "fp8" if differs == "activations" else None
    )
    x = torch.randn(3, 128)
    assert all(map(torch.equal, qs.FusedQuantLinear([gate, up])(x), (gate(x), up(x))))


@each_mode
def test_cross_attention_applies_every_scale_with_no_step_after_loading(mode):
    folder, parent = fixture("quark-mllama-fp8"), "model.language_model.layers.1.cross_attn"
    io, weights, stored = expected(folder, "io"), expected(folder, "weights"), load_file(folder / "model.safetensors")

    def fp8(x, scale):
        return (x / stored[scale].float()).clamp(-448, 448).to(torch.float8_e4m3fn).float() * stored[scale].float()

    layer = qs.CrossAttentionQKV(*load("quark-mllama-fp8", parent, "qkv", mode))
    q, *keys_and_values = layer(io["layer_input"], io["cross_attention_states"])
    assert max_error(q, io["layer_output"]) <= 1e-5
    for got, name in zip(keys_and_values, (f"{parent}.k_proj", f"{parent}.v_proj"), strict=True):
        product = fp8(io["cross_attention_states"], f"{name}.input_scale") @ weights[f"{name}.weight"].T
        assert max_error(got, fp8(product, f"{name}.output_scale")) <= 1e-5
    assert layer(io["layer_input"])[1:] == (None, None)


def test_cross_attention_inputs_may_differ_in_width():
    q, k, v = (qs.quantize(torch.randn(8, width), "fp8") for width in (32, 64, 64))
    x, states = torch.randn(2, 32), torch.randn(5, 64)
    outputs = qs.CrossAttentionQKV(*map(qs.QuantLinear, (q, k, v)))(x, states)
    for y, given, weight in zip(outputs, (x, states, states), (q, k, v), strict=True):
        assert_product(y, given, weight.dequantize(torch.float64))
    with pytest.raises(qs.QuantscopeError, match="one input width"):
        qs.FusedQuantLinear([qs.QuantLinear(q), qs.QuantLinear(k)])
