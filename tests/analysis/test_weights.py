"""Scale statistics and weight error, against numpy on the raw files."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quantscope as qs
from support import FLOAT, LAYER, SAMPLE, W4A4, expected, variant


def test_scale_statistics():
    stored, weights = load_file(W4A4 / "model.safetensors"), expected(W4A4, "weights")
    table = qs.scale_stats(W4A4)
    assert list(table["layer"]) == qs.open(W4A4).layers
    for row in table.itertuples():
        log2 = stored[f"{row.layer}.weight_scale"].numpy().astype(float) - 127
        elements = np.abs(weights[f"{row.layer}.weight"].double().numpy() / np.exp2(log2).repeat(32, axis=1))
        assert (row.blocks, row.log2_min, row.log2_median, row.log2_max) == (
            log2.size,
            log2.min(),
            np.median(log2),
            log2.max(),
        )
        assert (row.log2_mean, row.log2_std) == pytest.approx((log2.mean(), log2.std()), abs=1e-12)
        assert (row.zero_share, row.largest_share) == pytest.approx(((elements == 0).mean(), (elements == 6).mean()))
        assert row.log2_counts == dict(zip(*np.unique(log2, return_counts=True), strict=True))


def test_the_arbitrary_scale_of_a_zero_block_is_left_out(tmp_path):
    def prune(stored):
        stored[f"{LAYER}.weight"][0, :32], stored[f"{LAYER}.weight_scale"][0, :2] = 0x80, 1

    row = qs.scale_stats(variant(W4A4, tmp_path / "model", prune)).set_index("layer").loc[LAYER]
    assert (row["zero_blocks"], sum(row["log2_counts"].values())) == (2, 128 * 12 - 2)
    assert row["log2_min"] > -20


def test_weight_error():
    base, weights = load_file(FLOAT / "model.safetensors"), expected(W4A4, "weights")
    table = qs.weight_error(W4A4, FLOAT)
    assert len(table) == 14
    for row in table.itertuples():
        exact = base[f"{row.layer}.weight"].double().numpy()
        error = weights[f"{row.layer}.weight"].double().numpy() - exact
        relative = np.linalg.norm(error) / np.linalg.norm(exact)
        assert (row.sqnr_db, row.relative_error) == pytest.approx((-20 * np.log10(relative), relative), rel=1e-12)
        assert row.max_error == np.abs(error).max()


def test_a_layer_without_error_has_infinite_sqnr(tmp_path):
    base = variant(FLOAT, tmp_path / "base", lambda stored: stored.update(expected(W4A4, "weights")))
    table = qs.weight_error(W4A4, base)
    assert (set(table["sqnr_db"]), set(table["relative_error"])) == ({np.inf}, {0})


def test_a_wrong_base_is_refused(tmp_path):
    broken = variant(FLOAT, tmp_path / "base", lambda stored: stored[f"{LAYER}.weight"][0, 0].fill_(torch.nan))
    for base, cause in [(SAMPLE, r"has BF16 \[64, 160\]"), (W4A4, "has U8"), (broken, "NaN or infinity in the base")]:
        with pytest.raises(qs.QuantscopeError, match=cause):
            qs.weight_error(W4A4, base)
