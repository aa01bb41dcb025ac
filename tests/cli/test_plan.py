"""`gradwire plan`, against arithmetic done here and against the bytes of real runs."""

import json
from pathlib import Path

import pytest
from rates import BYTES, NO_RATES, SPELLINGS_OF_2500_MBIT


@pytest.fixture
def plan(gradwire):
    """Returns the document, with its rows by exchange and bits."""

    def run(*flags, parameters="124M", ranks=16, link="10gbit", step_ms=130):
        job = ("--parameters", parameters, "--ranks", ranks, "--link", link, "--step-ms", step_ms)
        report = gradwire.json("plan", *job, *flags)
        return {**report, **{(row["exchange"], row["bits"]): row for row in report["rows"]}}

    return run


def wire_ms(count, gbit):
    return 8 * count / gbit / 1e6


def test_a_slow_link_sets_the_time(plan):
    report = plan("--overlap", 0, link="100mbit")
    assert len(report["rows"]) == 9
    assert report["dense", 32]["bytes_sent"] == pytest.approx(2 * 15 / 16 * 4 * 124e6, rel=1e-3)
    for bits in (0.25, 0.5, 1, 2):
        assert report["gather", bits]["bytes_sent"] == pytest.approx(15 * bits * 124e6 / 8, rel=0.1)
    assert 2 * 15 / 16 < 8 * report["sharded", 1]["bytes_sent"] / 124e6 <= 3
    for row in report["rows"]:
        assert 1 < row["ms"] / wire_ms(row["bytes_sent"], 0.1) < 1.1
        assert row["step_ms"] == pytest.approx(130 + row["local_ms"] + row["network_ms"])
        assert row["speedup"] == pytest.approx(report["dense", 32]["step_ms"] / row["step_ms"])
    assert (report["best"], report["auto"], report["dense_wins"]) == ("sharded", "sharded", False)


def test_bytes_are_those_of_a_real_run(gradwire, plan):
    """The benchmark has one flat tensor. So small a transformer sends 5% more, for its biases."""
    report = plan("--bits", 2, parameters="2M", ranks=3)
    flags = ("--device", "cpu", "--elements", "2M", "--bits", 2, "--calls", 1, "--no-baseline")
    rows = gradwire.json("bench", "exchange", *flags, ranks=3)["rows"]
    assert len(rows) == len(report["rows"]) == 3
    for row in rows:
        assert report[row["exchange"], row["bits"]]["bytes_sent"] == pytest.approx(
            row["bytes_sent"], rel=0.06
        )


@pytest.mark.parametrize(
    ("flags", "job"),
    [
        (("--device", "cpu", "--ranks-per-node", 2, "--node-link", "400gbit"), {"ranks": 2}),  # A slow codec.
        ((), {"link": "400gbit", "step_ms": 2000}),  # The backward pass hides everything.
        (("--ranks-per-node", 8), {"ranks": 8}),  # Nothing crosses the link.
        ((), {"ranks": 1}),
        ((), {"ranks": 2, "link": "160gbit", "step_ms": 44}),  # Shaping takes longer than the link saves.
    ],
    ids=range(5),
)
def test_it_says_when_dense_wins(plan, flags, job):
    report = plan(*flags, **job)
    assert (report["best"], report["dense_wins"]) == ("dense", True)
    assert report["verdict"].startswith("dense wins")


def test_overlap_hides_the_network_behind_part_of_the_step(plan):
    rows = plan("--overlap", 0.5, "--latency-us", 0, step_ms=200)
    dense, sharded = rows["dense", 32], rows["sharded", 1]
    assert 90 < 200 + dense["ms"] - dense["step_ms"] < 100
    assert sharded["local_ms"] < sharded["step_ms"] - 200 < sharded["local_ms"] + sharded["network_ms"] / 4


def test_latency_counts_for_each_leg(plan):
    near, far = (plan("--latency-us", latency, ranks=2) for latency in (0, 20_000))
    for key, legs in ((("gather", 1), 1), (("sharded", 1), 2), (("dense", 32), 2)):
        assert far[key]["ms"] - near[key]["ms"] == pytest.approx(20 * legs)


def test_a_nodes_ranks_share_its_link(plan):
    report = plan("--ranks-per-node", 8, "--node-link", "1000tbit", "--latency-us", 0, ranks=64)
    two_level, one_rank_a_node = report["two-level", 1], plan("--latency-us", 0, ranks=8)["sharded", 1]
    assert two_level["across_nodes"] == "sharded"
    assert two_level["network_ms"] == pytest.approx(one_rank_a_node["network_ms"], rel=0.05)
    assert report["sharded", 1]["network_ms"] > 7 * two_level["network_ms"]
    assert report["best"] == report["auto"] == "two-level"


def test_unequal_nodes_have_one_level(plan):
    report = plan("--ranks-per-node", 8, ranks=20)
    assert ("two-level", 1) not in report
    assert report["notice"]


def test_local_work_is_about_what_the_hook_was_measured_to_cost(plan):
    lines = (Path(__file__).parents[2] / "bench/results/step_time.jsonl").read_text().splitlines()
    alone = {row["method"]: row["milliseconds"] for row in map(json.loads, lines) if row["ranks"] == 1}
    predicted = plan(ranks=2, link="1000tbit")["gather", 1]["local_ms"]
    assert predicted == pytest.approx(alone["gradwire"] - alone["float32"], rel=0.3)


def test_a_measured_codec_replaces_the_built_in_one(plan):
    assert plan("--codec-ms", 77, ranks=2)["gather", 1]["local_ms"] == pytest.approx(77)


def test_thousands_of_ranks(plan):
    report = plan("--ranks-per-node", 8, parameters="70B", ranks=4096, link="100gbit", step_ms=2000)
    assert report["gather", 1]["step_ms"] > report["dense", 32]["step_ms"] > report["two-level", 1]["step_ms"]


@pytest.mark.parametrize("link", SPELLINGS_OF_2500_MBIT)
def test_rates_and_counts_as_people_write_them(plan, link):
    report = plan(link=link, parameters="1.3B")
    assert (report["link_bits_per_s"], report["parameters"]) == (2.5e9, 1_300_000_000)


def test_every_whole_number_takes_the_forms_of_a_size(plan):
    report = plan("--ranks-per-node", "2^3", parameters="124 M", ranks="1e2")
    assert (report["parameters"], report["ranks"], report["ranks_per_node"]) == (124_000_000, 100, 8)


def test_the_table_needs_no_mpi(gradwire):
    flags = ("--parameters", 1, "--ranks", 2, "--link", "1gbit", "--step-ms", 0)
    table = gradwire.text("plan", *flags, env={"OMPI_MCA_pml": "none-such"})
    assert "step ms" in table
    assert "verdict" in table


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"--link": "10"}, "--link takes a rate"),
        ({"--link": "0gbit"}, "not '0gbit'"),
        ({"--link": "nangbit"}, "not 'nangbit'"),
        ({"--link": "10GB/s"}, "reads as bytes"),
        ({"--node-link": "fast"}, "--node-link takes a rate"),
        ({"--ranks": "0"}, "found '0'"),
        ({"--step-ms": "-1"}, "found '-1'"),
        ({"--step-ms": None}, "are all required"),
        *(({"--link": text}, "reads as bytes") for text in BYTES),
        *(({"--link": text}, f"not '{text}'") for text in NO_RATES),
    ],
)
def test_errors_name_the_cause(gradwire, changes, cause):
    flags = {"--parameters": "1M", "--ranks": "4", "--link": "1gbit", "--step-ms": "10", **changes}
    assert cause in gradwire.error("plan", *(f"{flag}={value}" for flag, value in flags.items() if value))
