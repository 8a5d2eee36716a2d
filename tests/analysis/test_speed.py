import itertools

import pytest
import torch

import quantscope as qs
from quantscope.analysis import speed
from quantscope.analysis.memory import transient_bytes
from support import FLOAT, MODES, W4A4

WEIGHTS, BIAS_BYTES = 2 * (3 * 384 * 128 + 2 * 128 * 128 + 2 * 64 * 128), 2 * 384 * 2


def test_transient_memory_is_the_peak_and_not_the_total_or_views():
    def work():
        for _ in range(5):
            first = torch.empty(1000, dtype=torch.uint8)
            second = first.view(10, 100) + 1
            del first, second

    assert transient_bytes(work) == 2000


@pytest.mark.parametrize(("sample_bytes", "measured"), [(1 << 30, 14), (1, 4)])
def test_the_table_covers_every_layer_whether_or_not_it_samples(monkeypatch, sample_bytes, measured):
    monkeypatch.setattr(speed, "SAMPLE_BYTES", sample_bytes)
    monkeypatch.setattr(speed, "perf_counter", itertools.count().__next__)  # each timed step takes 1
    table = qs.tradeoff(W4A4, batches=[4, 1])
    assert table.attrs["layers_measured"] == measured
    assert list(zip(table["mode"], table["batch"], strict=True)) == list(itertools.product(MODES, [1, 4]))
    assert set(table["seconds"]) == set(table["load_seconds"]) == {14}

    rows = table[table["batch"] == 1].set_index("mode")
    packed = WEIGHTS * 4.25 / 8 + BIAS_BYTES
    assert rows["bytes"].to_dict() == {"runtime": packed, "load": 2 * WEIGHTS + BIAS_BYTES, "unfused": packed}
    extra = rows["peak_bytes"] - rows["bytes"]
    assert extra["runtime"] == extra["load"] == 2 * (384 + 128)  # the rounded input and the output
    assert extra["unfused"] == extra["load"] + 2 * 384 * 128


def test_bad_input_names_its_cause():
    for source, batches, cause in [(FLOAT, [1], "float checkpoint"), (W4A4, [0], "at least 1"), (W4A4, [], "empty")]:
        with pytest.raises(qs.QuantscopeError, match=cause):
            qs.tradeoff(source, batches=batches)
