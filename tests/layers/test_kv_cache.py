import copy

import pytest
import torch
from safetensors.torch import load_file

import quantscope as qs
from support import expected, fixture, l2_error, variant

FOLDER = fixture("ct-fp8-static-kv")
IDS = expected(FOLDER, "io")["input_ids"]
OPTIONS = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 4, "do_sample": False}


def test_the_cache_holds_keys_after_rope_as_fp8_bytes_under_the_files_scales(tmp_path):
    def drop_scales(stored):
        for name in [name for name in stored if name.endswith(("k_scale", "v_scale"))]:
            del stored[name]

    folders = FOLDER, variant(FOLDER, tmp_path / "model", drop_scales)
    ours, plain = (qs.load_model(folder, dtype=torch.float32)(IDS).past_key_values.layers[0] for folder in folders)
    for part, got, floats in [("k", ours.keys, plain.keys), ("v", ours.values, plain.values)]:
        scale = load_file(FOLDER / "model.safetensors")[f"model.layers.0.self_attn.{part}_scale"].float()
        assert got.dtype is torch.uint8
        assert (
            got.view(torch.float8_e4m3fn)
            .float()
            .equal((floats / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float())
        )


def test_no_cache_gives_the_same_logits_and_the_switch_turns_it_off():
    model = copy.deepcopy(qs.load_model(FOLDER, dtype=torch.float32))
    assert model(IDS, use_cache=False).logits.equal(model(IDS, use_cache=True).logits)
    assert qs.load_model(FOLDER, quantize_activations=False)(IDS).past_key_values.layers[0].keys.dtype is torch.bfloat16


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"num_beams": 2},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_generate(how):
    model = qs.load_model(FOLDER, dtype=torch.float32)
    uncached = {key: value for key, value in how.items() if key == "num_beams"}
    assert model.generate(IDS, **OPTIONS, **how).equal(model.generate(IDS, **OPTIONS, **uncached, use_cache=False))


def test_cross_attention_reads_its_cached_bytes_back(tmp_path):
    source = fixture("quark-mllama-fp8")
    folder = variant(
        source, tmp_path / "model", config=lambda c: c["quantization_config"].update(kv_cache_post_rope=True)
    )
    io, model = expected(source, "io"), qs.load_model(folder, dtype=torch.float32)
    image = {key: io[key] for key in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
    ids, mask = io["input_ids"], io["cross_attention_mask"]
    cache = model(ids[:, :-1], cross_attention_mask=mask[:, :-1], **image).past_key_values
    assert cache.layers[1].keys.dtype is torch.uint8
    stepped = model(ids[:, -1:], cross_attention_mask=mask, past_key_values=cache).logits[:, -1]
    assert l2_error(stepped, model(ids, cross_attention_mask=mask, **image).logits[:, -1]) <= 1e-2


def test_gradients_pass_through_a_cache_that_is_partly_full():
    model = qs.load_model(FOLDER, dtype=torch.float32)
    embedded = model.model.embed_tokens(IDS)
    last = embedded[:, 10:].clone().requires_grad_()
    whole = model(inputs_embeds=torch.cat((embedded[:, :10], last), dim=1), use_cache=False).logits[:, 10:]
    stepped = model(inputs_embeds=last, past_key_values=model(IDS[:, :10]).past_key_values).logits
    assert l2_error(*(torch.autograd.grad(logits.square().sum(), last)[0] for logits in (stepped, whole))) <= 1e-2
