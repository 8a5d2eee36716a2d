import numpy as np
import pandas as pd
import pytest

import quantscope as qs
from quantscope.views import units
from quantscope.views.scales import plot_scale_map
from quantscope.views.speed import speed_verdict
from quantscope.views.theme import new_figure, render
from support import FLOAT, W4A4


@pytest.fixture
def ax():
    return new_figure(3).add_subplot()


@pytest.mark.parametrize(
    ("load_seconds", "verdict"),
    [
        ([2, 2, 2], "run time is faster at every"),
        ([2, 1, 0.99], "run time is no slower at every"),
        ([2, 0.5, 0.5], "load is faster from 16 rows"),
        ([2, 0.5, 2], "only at a batch of 16"),
        ([0.5, 0.5, 0.5], "load is faster at every"),
    ],
)
def test_the_speed_verdict_follows_the_data(load_seconds, verdict):
    table = pd.DataFrame(
        {"mode": ["runtime"] * 3 + ["load"] * 3, "batch": [1, 16, 256] * 2, "seconds": [1] * 3 + load_seconds}
    )
    assert verdict in speed_verdict(table)


def test_the_error_plot_shows_every_layer_and_names_the_worst_as_plain_text(ax):
    table = qs.weight_error(W4A4, FLOAT)
    table.loc[3, ["layer", "sqnr_db"]] = r"$\bad{math$", 2.0
    assert qs.plot_error(table, ax=ax) is ax
    assert sorted(y for points in ax.collections for _, y in points.get_offsets()) == sorted(table["sqnr_db"])
    assert "bad{math" in ax.texts[0].get_text()
    assert render(ax.figure, "png").startswith(b"\x89PNG")


def test_each_column_of_the_scale_plot_is_one_whole_layer(ax):
    qs.plot_scales(qs.scale_stats(W4A4), ax=ax)
    columns = np.concatenate([mesh.get_array().sum(axis=0) for mesh in ax.collections])
    assert list(columns) == pytest.approx([1] * 14)


def test_one_outlier_survives_in_the_map_of_a_large_layer(ax):
    scales = np.zeros((14336, 128), np.float32)
    scales[7001, 99] = 9
    assert plot_scale_map(scales, (14336, 4096), ax).images[0].get_array().max() == 9


@pytest.mark.parametrize("plot", [qs.plot_error, qs.plot_scales, qs.plot_tradeoff])
def test_a_plot_says_which_table_it_needs(plot):
    with pytest.raises(qs.QuantscopeError, match=r"table that qs\.\w+ returns"):
        plot(W4A4)


def test_units():
    assert [units.size(n) for n in (512, 56_401_920, 2.5e9)] == ["512 B", "56.4 MB", "2.50 GB"]
    assert [units.duration(s) for s in (3e-5, 0.0123, 125)] == ["30.0 µs", "12.3 ms", "125 s"]
    assert [units.digits(v) for v in (0, float("nan"), 1e30)] == ["0", "NaN", "1.00e+30"]
