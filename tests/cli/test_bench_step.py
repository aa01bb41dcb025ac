"""`gradwire bench step`. Nothing here depends on speed."""

import pytest

BENCH = ("bench", "step")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("bits", [0.25, 1])
def test_a_step_is_verified_and_its_figures_agree(gradwire, device, bits):
    report = gradwire.json(
        *BENCH, "--device", device, "--model=flat", "--elements=2^17+5", "--bits", str(bits)
    )
    (row,) = report["rows"]
    assert (row["model"], row["elements"], row["buckets"], row["bits"]) == ("flat", 2**17 + 5, 1, bits)
    assert row["verified"] is True
    assert row["ratio"] == pytest.approx(row["ms"] / row["floor_ms"])
    assert (row["launches"] is None) == (device == "cpu")


@pytest.mark.parametrize("device", ["cuda"])
def test_launches_grow_with_the_buckets_and_not_with_the_tensors(gradwire, device):
    (flat,) = gradwire.json(*BENCH, "--device", device, "--model=flat", "--elements=2^20")["rows"]
    (gpt2,) = gradwire.json(*BENCH, "--device", device, "--model=gpt2")["rows"]
    assert (gpt2["elements"], gpt2["buckets"], gpt2["verified"]) == (124_439_808, 13, True)
    assert flat["launches"] < gpt2["launches"] <= 13 * flat["launches"]
