import pytest


@pytest.mark.parametrize(("device", "system"), [("cpu", "posix_memalign"), ("cuda", "cudaMallocAsync")])
def test_rows_are_verified_and_a_learned_step_allocates_nothing(gradwire, device, system):
    report = gradwire.json("bench", "memory", "--device", device)
    rows = report["rows"]
    assert [row["allocator"] for row in rows] == ["workspace", "monotonic_buffer_resource", system]
    for row in rows:
        assert row["verified"]
        assert row["ratio"] == pytest.approx(row["ns"] / rows[0]["ns"])
    training = report["training"]
    assert training["first_step_allocations"] > 0
    assert training["later_allocations"] == 0
    # 64 examples through layers of 512, 256 and 10 and back, and 30% more.
    assert training["learned_bytes"] == pytest.approx(1.3 * 64 * 4 * (2 * 512 + 2 * 256 + 10), abs=256)
