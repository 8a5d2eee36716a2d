import math

import pytest
import torch
import transformers

import quantscope as qs
from support import FLOAT, SAMPLE, W4A4, expected, variant

IDS = list(range(40))


def test_the_figures_follow_from_quarks_logits_and_stock_transformers(tmp_path):
    io = expected(W4A4, "io")
    ids, stock = io["input_ids"], transformers.AutoModelForCausalLM.from_pretrained(FLOAT, dtype=torch.float32)
    p, q = (logits[:, :-1].detach().double().softmax(-1) for logits in (stock(ids).logits, io["logits_weight_only"]))
    folder = variant(
        W4A4, tmp_path / "model", config=lambda c: c["quantization_config"]["global_quant_config"].pop("input_tensors")
    )

    result = qs.compare(folder, FLOAT, tokens=ids.flatten().tolist(), window=16)
    assert result == qs.compare(folder, FLOAT, tokens=ids)
    assert result.positions == 30
    for got, shares in [(result.perplexity, q), (result.base_perplexity, p)]:
        assert got == pytest.approx(float(shares.gather(-1, ids[:, 1:, None]).log().mean().neg().exp()), rel=1e-5)
    assert result.kl == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=1e-4)
    assert result.top1 == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()))


def test_a_model_does_not_differ_from_itself():
    result = qs.compare(SAMPLE, SAMPLE, max_tokens=600)
    assert (result.kl, result.top1, result.perplexity, result.positions) == (0, 1, result.base_perplexity, 598)


def test_text_is_scored_as_its_tokens(quantized_sample):
    text = "The value of an expression is the object that it names."
    ids = transformers.AutoTokenizer.from_pretrained(SAMPLE)(text, add_special_tokens=False)["input_ids"]
    assert qs.compare(quantized_sample, SAMPLE, text=text) == qs.compare(quantized_sample, SAMPLE, tokens=ids)


def test_nan_logits_are_not_scored_as_agreement(tmp_path):
    broken = variant(FLOAT, tmp_path / "model", lambda stored: stored["model.norm.weight"].fill_(torch.nan))
    result = qs.compare(broken, broken, tokens=IDS)
    assert math.isnan(result.perplexity) and math.isnan(result.kl) and result.top1 == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no tokenizer"),
        ({"tokens": IDS, "text": "both"}, "not both"),
        ({"tokens": [1]}, "at least 2 tokens"),
        ({"tokens": []}, "at least 2 tokens"),
        ({"tokens": [1, 256]}, "256 is outside the vocabulary"),
        ({"tokens": [1.5, 2.0]}, "must be integers"),
        ({"tokens": [[1, 2], [3]]}, "rectangular"),
        ({"tokens": IDS, "window": 1}, "window must be"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(qs.QuantscopeError, match=cause):
        qs.compare(W4A4, FLOAT, **options)
