import json

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import quantscope as qs
from support import FLOAT, LAYER, MODES, SAMPLE, W4A4, expected, fixture, l2_error, max_error, round_to_mxfp4, variant

each_mode = pytest.mark.parametrize("mode", MODES)
each_export = pytest.mark.parametrize("name", ["quark-mxfp4-w4a4", "quark-mxfp4-weight-only"])
IDS = torch.arange(3, 35).view(2, 16)


@each_mode
@each_export
def test_a_layer_gives_quarks_output(name, mode):
    io = expected(fixture(name), "io")
    layer = qs.load_layer(fixture(name), LAYER, dequant=mode, dtype=torch.float32)
    assert max_error(layer(io["layer_input"]), io["layer_output"]) <= 1e-5


@each_mode
@each_export
def test_a_model_gives_quarks_logits(name, mode):
    io = expected(fixture(name), "io")

    def logits(**options):
        return qs.load_model(fixture(name), dequant=mode, **options)(io["input_ids"]).logits

    plain = io["logits_weight_only"]
    assert max_error(logits(dtype=torch.float32, quantize_activations=False), plain) <= 1e-5
    assert (narrow := logits(quantize_activations=False)).dtype is torch.bfloat16
    assert l2_error(narrow.float(), plain) <= 2e-2
    # A last bit can flip an activation's code, so this is held to the gap that rounding activations opens.
    assert l2_error(logits(dtype=torch.float32), io["logits"]) <= max(0.85 * l2_error(plain, io["logits"]), 1e-5)


def stock_twin(folder, layers):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name in layers:
        weight = model.get_submodule(name).weight
        weight.data = round_to_mxfp4(weight).float()
    return model


def test_generate_follows_stock_transformers_on_the_same_weights(quantized_sample):
    model = qs.load_model(quantized_sample, dtype=torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 12, "do_sample": False}
    assert model.generate(IDS, **options).equal(stock_twin(SAMPLE, quantized_sample.layers).generate(IDS, **options))


@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "opt", "gpt_neox", "olmo2"]
)
def test_other_architectures_match_stock_transformers(tmp_path, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "ffn_dim": 96, "word_embed_proj_dim": 64, "head_dim": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 70}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "float")
    checkpoint = qs.quantize_checkpoint(tmp_path / "float", tmp_path / "mxfp4")
    assert len(checkpoint.layers) >= 8
    want = stock_twin(tmp_path / "float", checkpoint.layers)(IDS).logits.detach()
    assert max_error(qs.load_model(checkpoint)(IDS).logits, want) <= 1e-5


def test_float_weights_are_never_made():
    shapes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with Watch():
        model = qs.load_model(W4A4)
    assert {shape for shape in shapes if len(shape) > 1} == {(256, 128)}  # the embedding and the head
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_modes_by_layer_name():
    model = qs.load_model(W4A4, dequant={LAYER: "load"})
    modes = {name: module.dequant for name, module in model.named_modules() if isinstance(module, qs.QuantLinear)}
    assert (modes.pop(LAYER), set(modes.values())) == ("load", {"runtime"})
    with pytest.raises(qs.QuantscopeError, match="no quantized layer"):
        qs.load_model(W4A4, dequant={"down_proj": "load"})


def test_a_stored_head_that_differs_is_not_tied_away(tmp_path):
    folder = variant(FLOAT, tmp_path / "model", config=lambda config: config.update(tie_word_embeddings=True))
    assert qs.load_model(folder)(IDS).logits.equal(qs.load_model(FLOAT)(IDS).logits)


@each_mode
def test_what_save_pretrained_writes_opens_again(tmp_path, mode):
    model = qs.load_model(W4A4, dequant=mode)
    model.save_pretrained(tmp_path)
    assert qs.load_model(tmp_path, dequant=mode)(IDS).logits.equal(model(IDS).logits)


def test_a_config_cannot_bring_in_code(tmp_path):
    remote = {"auto_map": {"AutoModelForCausalLM": "evil.Model", "AutoConfig": "evil.Config"}}
    folder = variant(W4A4, tmp_path / "model", config=lambda c: c.update(remote, attn_implementation="evil/kernel"))
    (folder / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert qs.load_model(folder).config._attn_implementation == "sdpa"
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"model_type": "evil"})
    )
    with pytest.raises(qs.QuantscopeError, match="never run"):
        qs.load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensors": lambda stored: stored.pop("model.norm.weight")}, "lacks model.norm.weight"),
        ({"tensors": lambda stored: stored.update(extra=torch.ones(1))}, "no place for extra"),
        ({"tensors": lambda stored: stored.pop("model.layers.1.self_attn.q_proj.bias")}, "with no bias in the file"),
        ({"config": lambda config: config.update(intermediate_size=512)}, r"makes it \[128, 512\]"),
        ({"config": lambda config: config.update(vocab_size=300)}, r"makes it \[300, 128\]"),
        ({"config": lambda config: config.update(num_hidden_layers=10**9)}, "more than it has tensors"),
        ({"config": lambda config: config.update(hidden_act="none")}, "cannot build"),
    ],
)
def test_a_file_that_does_not_fit_its_config_is_refused(tmp_path, change, cause):
    with pytest.raises(qs.QuantscopeError, match=cause):
        qs.load_model(variant(W4A4, tmp_path / "model", **change))


def test_experts_are_refused_rather_than_left_out():
    with pytest.raises(qs.QuantscopeError, match="mixture of experts"):
        qs.load_model(fixture("quark-moe-mxfp4"))
