"""`gradwire bench linalg`. Nothing here depends on speed."""

import pytest

BENCH = ("bench", "linalg")
FUNCTIONS = {
    f"{arc}{name}{kind}" for arc in ("", "a") for name in ("sin", "cos", "tan") for kind in ("", "h")
}
ARITHMETIC = {"add", "subtract", "multiply", "divide"}
REDUCTIONS = {"sum", "min", "max", "max_magnitude", "count_if", "contains"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_row_is_verified_and_its_figures_agree(gradwire, device):
    size = 67
    report = gradwire.json(*BENCH, "--device", device, "--order", size)
    assert (report["device"], report["order"]) == (device, size)
    rows = {(row["routine"], row["operands"]): row for row in report["rows"]}
    assert len(rows) == len(report["rows"])

    def beside(baseline):
        return {row["routine"] for row in rows.values() if row["baseline"] == baseline}

    assert beside("raw") == {"gemv", "gemm", "getrf", "syev"}
    assert beside("copy") == {"fill", "copy", "transpose"} | FUNCTIONS | ARITHMETIC | REDUCTIONS
    for row in rows.values():
        assert row["verified"] is True
        assert row["ratio"] == pytest.approx(row["ms"] / row["baseline_ms"])
        assert (row["gb_per_s"] is None) == (row["baseline"] == "raw")
    for key, elements in {
        ("sum", "contiguous"): size * size,
        ("sin", "contiguous"): 2 * size * size,
        ("add", "padded"): 3 * size * (size - 1),
    }.items():
        assert rows[key]["gb_per_s"] == pytest.approx(4 * elements / rows[key]["ms"] / 1e6)


def test_the_smallest_size_gives_a_table_and_a_smaller_is_refused(gradwire):
    table = gradwire.text(*BENCH, "--device", "cpu", "--order", 2)
    assert "% of copy" in table
    assert table.splitlines()[-1].split()[0] == "syev"
    assert "--order" in gradwire.error(*BENCH, "--order", 1)
