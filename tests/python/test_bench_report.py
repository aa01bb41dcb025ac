"""bench/training_report.py, on figures whose verdicts are known, and the names of runs."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))

import training_report  # noqa: E402
from quality import study  # noqa: E402
from training_tables import losses, markdown, speed  # noqa: E402


def run(name, loss, bytes_per_step=125_000):
    figures = {"loss": loss, "bits": 1, "bytes_per_step": bytes_per_step, "curve": [[100, 4], [200, loss]]}
    return {"run": f"gpt:adamw:{name}", "setup": {"parameters": 10**6}, "device": "", "torch": "", **figures}


SWEEP = [run(f"dense:{rate}:0", loss) for rate, loss in {1: 2.2, 2: 2.0, 4: 2.01, 8: 2.015, 16: None}.items()]


def test_the_tuned_rate_is_the_middle_of_the_good_ones():
    assert study.tuned_rate(SWEEP, ("gpt", "adamw")) == 4
    assert study.tuned_rate(SWEEP[:3], ("gpt", "adamw")) == 2
    assert study.tuned_rate(SWEEP, ("gpt", "sgd")) is None


def test_losses_are_judged_on_equal_seeds_at_the_tuned_rate():
    rows = [*SWEEP, run("dense:4:1", 1.99), run("dense:4:2", 9), run("gather:2:0", 1)]
    rows += [run("gather:4:0", 2.02), run("gather:4:1", 2.04), run("sharded:4:0", 2)]
    rows += [run("updates:6:0", 2.11), run("updates-sharded:6:0", None)]
    gather, sharded, *_, updates, diverged = (target.cells()[2:] for target in losses.targets(rows))
    assert gather == ["+1.50%", "**missed**"]
    assert sharded == ["", "not measured"]
    assert updates == ["+4.98%", "met"]
    assert diverged == ["diverged", "**missed**"]


def test_time_to_a_loss_counts_steps_and_bytes():
    text = losses.time_table([run("dense:1:0", 2, 125_000_000), run("gather:1:0", 2.1)], compute_seconds=0.1)
    assert "| 6.0% | dense | 1 | 194 | 213.4 s | 38.8 s | 27.2 s |" in text
    assert "| 1.5% | gather | 1 | not reached |" in text


def test_time_to_a_loss_lists_update_sharing_once_at_its_best_rate():
    rows = [run("dense:1:0", 2), run("updates:2:0", 3), run("updates:3:0", 2), run("updates:4:0", 3)]
    text = losses.time_table(rows, compute_seconds=0.1)
    assert text.count("| 6.0% | update sharing, gather |") == 1
    assert "not reached" not in text


def test_step_times_are_judged_at_their_own_rate():
    times = {("none", 10): 100, ("gradwire", 10): 120, ("bfloat16", 10): 216, ("gradwire", 1): 300}
    rows = [{"method": method, "gbit": gbit, "milliseconds": ms} for (method, gbit), ms in times.items()]
    verdicts = [target.cells()[2:] for target in speed.targets(rows)]
    assert verdicts == [["1.20x", "met"], ["1.80x", "**missed**"], ["", "not measured"], ["", "not measured"]]
    assert speed.defeats(rows) == "Faster than gradwire here: no other method."
    rows.append({"method": "float32", "gbit": 1, "milliseconds": 290})
    assert speed.defeats(rows) == "Faster than gradwire here: float32 all-reduce at 1 Gbit/s."


def test_the_page_has_a_place_for_each_table():
    page, parts = (ROOT / "docs/training.md").read_text(), training_report.make_parts([], SWEEP, 0)
    filled = markdown.fill(page, parts)
    assert "| GPT, AdamW: loss | 16 |  | diverged |" in filled
    assert markdown.fill(filled, parts) == filled


def test_each_tuned_run_of_the_study_has_a_sweep():
    runs = [run for pattern in study.STUDY for run in study.expand(pattern)]
    assert {run.task for run in runs if run.rate is None} == {run.task for run in runs if run.is_in_sweep}
    assert all(study.parse(str(run)) == run for run in runs)


@pytest.mark.parametrize(
    "name",
    [
        "gpt:adamw:dense:1",
        "gpt:adamw:sign:1:0",
        "gpt:adamw:dense@1:1:0",
        "gpt:sgd:updates:1:0",
        "cnn:sgd:topk:nan:0",
    ],
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match=name):
        study.expand(name)
