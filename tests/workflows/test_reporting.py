import html
import re

import pytest
import torch

import quantscope as qs
from quantscope.analysis import speed
from quantscope.workflows import reporting
from support import EXPORTS, FLOAT, LAYER, SAMPLE, W4A4, about, expected, fixture, variant

TEXT = "A function is an object that can be called. " * 20


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(speed, "MOST_ROUNDS", 1)


@pytest.fixture
def words(tmp_path):
    """Writes a report, and gives the text that a reader sees."""

    def write(source, **options):
        page = qs.report(source, tmp_path / "report.html", **options).read_text(encoding="utf-8")
        return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())

    return write


def test_a_float_model_is_quantized_and_scored_both_ways(words, tmp_path, quantized_sample):
    shown = words(SAMPLE, text=TEXT)
    both = qs.quantize_checkpoint(SAMPLE, tmp_path / "both", activations="mxfp4")
    for row, source in [(r"Weights only \(this checkpoint\)", quantized_sample), ("Weights and activations", both)]:
        perplexity, kl = re.search(rf"{row} ([\d.]+) ([\d.]+)", shown).groups()
        result = qs.compare(source, SAMPLE, text=TEXT)
        assert (float(perplexity), float(kl)) == pytest.approx((result.perplexity, result.kl), rel=1e-3)
    assert f"{qs.open(SAMPLE).nbytes / quantized_sample.nbytes:.2f}× smaller" in shown
    assert "shrink 3.76×" in shown and "tied embedding stays in bfloat16" in shown
    sections = ["Memory and speed", "Scale distributions", "Error by layer", "Machine, versions and method"]
    assert sorted(sections, key=shown.index) == sections
    assert "left out" not in shown and "could not be downloaded" not in shown


def test_what_is_left_out_is_explained(words):
    assert "no base was given" in (shown := words(W4A4)) and "SQNR" not in shown
    assert "There is no tokenizer" in (shown := words(W4A4, base=FLOAT)) and "SQNR ranges from" in shown


def test_models_too_large_to_run_still_get_a_report(words, monkeypatch):
    monkeypatch.setattr(reporting, "installed_memory", lambda: 1000)
    assert "are left out. In float32 the models need" in words(SAMPLE)


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gets_a_report_with_no_false_alarm(words, name):
    folder = fixture(name)
    base = FLOAT if about(folder).get("base") == "llama-float" else None
    shown = words(folder, base=base)
    assert f"Its {len(expected(folder, 'weights'))} quantized layers" in shown
    assert "does not explain" not in shown and not re.search(r"\b(nan|NaN|None)\b", shown)
    assert ("overstates" in shown) == name.startswith("awq")
    assert ("no tuned kernel" in shown) == ("mxfp4" not in name)


def test_a_wrongly_packed_layer_is_the_first_finding(words, tmp_path):
    def swap(stored):
        stored[f"{LAYER}.weight"] = stored[f"{LAYER}.weight"] >> 4 | stored[f"{LAYER}.weight"] << 4

    shown = words(variant(W4A4, tmp_path / "model", swap), base=FLOAT)
    assert shown.index(f"error in 1 of 14 layers. The worst is {LAYER}") < shown.index("The model is")


def test_a_model_of_zeros_and_nan_gets_a_page_that_says_so(words, tmp_path):
    def ruin(stored):
        for name, tensor in stored.items():
            tensor.fill_(torch.nan if name == "model.norm.weight" else 0)

    assert "output is not finite" in words(variant(SAMPLE, tmp_path / "model", ruin), text=TEXT)


def test_an_input_is_never_the_output(tmp_path):
    source = variant(W4A4, tmp_path / "model")
    (text := tmp_path / "text.txt").write_text(TEXT)
    (link := tmp_path / "link.html").symlink_to(source / "model.safetensors")
    for out in (source / "config.json", link, text, source, text / "report.html"):
        with pytest.raises(qs.QuantscopeError, match=r"never overwritten|is a folder|Cannot write"):
            qs.report(source, out, text=text)
    assert len(qs.open(source).layers) == 14 and text.read_text() == TEXT


def test_in_a_browser_the_page_fetches_nothing_and_a_checkpoints_text_stays_text(page, tmp_path):
    name = '<img src=x onerror="alert(1)">\x1b[2J$x^{$'

    def rename(stored):
        for key in [key for key in stored if key.startswith(LAYER)]:
            stored[key.replace("down_proj", name)] = stored.pop(key)

    source, base = (variant(folder, tmp_path / f"<b>{i}", rename) for i, folder in enumerate((W4A4, FLOAT)))
    out, events = qs.report(source, tmp_path / "report.html", base=base), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(out.as_uri())
    assert events == [out.as_uri()]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.inner_text("h1") == "<b>0 in MXFP4"
    assert name.replace("\x1b", r"\x1b") in page.text_content("#error")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
