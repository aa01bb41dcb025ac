"""`gradwire replay`: the exchange and the report, with NumPy as the reference."""

import json

import numpy as np
import pytest
from conftest import CPU, CUDA_NCCL, PLACES

REPLAY = ("replay", "in{rank}.npy", "--out", "out{rank}.npy", "--residual", "left{rank}.npy")


def gaussian(ranks, steps, elements):
    return np.random.default_rng(1).standard_normal((ranks, steps, elements), np.float32)


def save(gradwire, gradients):
    for rank, array in enumerate(gradients):
        np.save(gradwire.folder / f"in{rank}.npy", array)


def replay(gradwire, gradients, *flags):
    """Returns the report, the results that all ranks must share, and each rank's residual."""
    ranks, steps, elements = gradients.shape
    save(gradwire, gradients)
    report = gradwire.json(*REPLAY, *flags, ranks=ranks if ranks > 1 else None)
    assert len({(gradwire.folder / f"out{rank}.npy").read_bytes() for rank in range(ranks)}) == 1
    results = np.load(gradwire.folder / "out0.npy")
    residuals = np.stack([np.load(gradwire.folder / f"left{rank}.npy") for rank in range(ranks)])
    assert (results.dtype, results.shape) == (np.float32, (steps, elements))
    assert (residuals.dtype, residuals.shape) == (np.float32, (ranks, elements))
    assert (report["ranks"], report["steps"], report["elements"]) == gradients.shape
    assert [step["step"] for step in report["per_step"]] == list(range(steps))
    return report, results.astype(np.float64), residuals.astype(np.float64)


def true_mean(gradients):
    return gradients.mean(axis=0, dtype=np.float64)


def relative_error(found, wanted, axis=None):
    return np.linalg.norm(found - wanted, axis=axis) / np.linalg.norm(wanted, axis=axis)


def conservation_error(gradients, results, residuals):
    return relative_error(results.sum(axis=0) + residuals.mean(axis=0), true_mean(gradients).sum(axis=0))


def step_errors(report, key="error"):
    return [step[key] for step in report["per_step"]]


@pytest.mark.parametrize(
    ("ranks", "place"),
    [
        pytest.param(1, CPU, id="1-cpu"),
        pytest.param(2, CPU, id="2-cpu"),
        *(pytest.param(3, *place.values, id=f"3-{place.id}") for place in PLACES),
    ],
)
def test_gradients_are_conserved_and_the_report_is_true(gradwire, ranks, place):
    steps, elements = 20, 100_003
    gradients = gaussian(ranks, steps, elements)
    report, results, residuals = replay(gradwire, gradients, "--exchange", "gather", *place)

    assert conservation_error(gradients, results, residuals) < 1e-5
    assert np.linalg.norm(residuals) < 3 * np.linalg.norm(gradients[:, 0])
    assert step_errors(report) == pytest.approx(relative_error(results, true_mean(gradients), axis=1))
    assert report["error"] == pytest.approx(relative_error(results, true_mean(gradients)))
    of_sums = relative_error(results.cumsum(axis=0), true_mean(gradients).cumsum(axis=0), axis=1)
    assert step_errors(report, "sum_error") == pytest.approx(of_sums)
    assert report["sum_error"] == pytest.approx(of_sums[-1])
    assert report["residual_norm"] == pytest.approx(np.linalg.norm(residuals), rel=1e-4)
    assert (report["skipped_steps"], report["guard_clips"], report["dropped_norm"]) == (0, 0, 0)
    assert report["bytes_sent"] == sum(step["bytes_sent"] for step in report["per_step"])
    assert report["bytes_sent"] == pytest.approx(steps * (ranks - 1) * elements / 8, rel=0.02)
    assert report["dense_bytes"] == pytest.approx(steps * 2 * (ranks - 1) / ranks * 4 * elements, rel=1e-4)
    assert (report["device"], report["transport"]) == (place[1], "nccl" if "nccl" in place else "mpi")


@pytest.mark.parametrize("place", PLACES)
def test_a_step_that_is_not_finite_is_skipped(gradwire, place):
    gradients = gaussian(2, 6, 50_000)
    gradients[1, 1, -1] = np.nan
    gradients[0, 3, 7] = -np.inf
    report, results, residuals = replay(gradwire, gradients, "--bits", 6, *place)

    finite = [0, 2, 4, 5]
    assert np.isnan(results[[1, 3]]).all()
    assert np.isfinite(residuals).all()
    assert [error is None for error in step_errors(report)] == [step not in finite for step in range(6)]
    assert report["skipped_steps"] == 2
    assert report["error"] == pytest.approx(relative_error(results[finite], true_mean(gradients[:, finite])))
    assert report["sum_error"] < report["error"] < 0.2


@pytest.mark.parametrize("place", [CPU, CUDA_NCCL], ids=["cpu", "cuda-nccl"])
@pytest.mark.parametrize(
    ("ranks", "asked", "per_node", "used"),
    [
        (3, "sharded", 1, "sharded"),
        (4, "sharded", 2, "sharded"),
        (4, "gather", 1, "gather"),
        (4, "two-level", 2, "two-level"),
        (3, "two-level", 2, "gather"),
        (4, "dense", 1, "dense"),
    ],
)
def test_every_exchange_conserves_gradients(gradwire, place, ranks, asked, per_node, used):
    steps, elements = 12, 100_003
    gradients = gaussian(ranks, steps, elements)
    flags = ("--exchange", asked, "--ranks-per-node", per_node)
    report, results, residuals = replay(gradwire, gradients, *flags, *place)

    assert conservation_error(gradients, results, residuals) < 1e-5
    assert np.linalg.norm(residuals.mean(axis=0)) < 4 * np.linalg.norm(true_mean(gradients)[0])
    assert report["exchange"] in ((used,) if asked == used else ("gather", "sharded"))
    assert (report["notice"] is None) == (asked == used)
    assert report["across_nodes"] == ("gather" if used == "two-level" else None)
    bits, in_node_bits = (8 * report[key] / steps / elements for key in ("bytes_sent", "in_node_bytes"))
    assert bits <= {"gather": 3.05, "sharded": 3, "two-level": 0.55, "dense": 48.01}[used]
    assert in_node_bits == pytest.approx(32 if used == "two-level" else 0, rel=0.05)


def test_bits_that_are_chosen_or_dense_conserve_gradients(gradwire):
    gradients = gaussian(2, 40, 10_000)
    for flags in (["--bits", "auto", "--least-bits", 2], ["--bits", "dense"]):
        report, results, residuals = replay(gradwire, gradients, "--device", "cpu", *flags)
        assert conservation_error(gradients, results, residuals) < 1e-5
        assert report["bits"] in ([2, 4, 8, 32] if "auto" in flags else [32])
        assert (report["bits_reason"] is not None) == ("auto" in flags)


def test_auto_takes_the_exchange_that_sends_least(gradwire):
    for ranks, exchange in ((1, "dense"), (2, "gather"), (5, "sharded")):
        assert replay(gradwire, gaussian(ranks, 1, 100_003), *CPU)[0]["exchange"] == exchange


def test_unequal_nodes_are_announced_once(gradwire):
    save(gradwire, gaussian(3, 1, 100_003))
    result = gradwire.run(*REPLAY, *CPU, "--ranks-per-node", 2, "--json", ranks=3)
    assert result.stderr.count(f"gradwire: {json.loads(result.stdout)['notice']}\n") == 1


@pytest.mark.parametrize("place", [CPU, CUDA_NCCL], ids=["cpu", "cuda-nccl"])
def test_save_and_load_split_a_run(gradwire, place):
    gradients = gaussian(4, 8, 100_003)
    flags = (*place, "--exchange", "sharded")
    _, results, residuals = replay(gradwire, gradients, *flags)
    first, early, _ = replay(gradwire, gradients[:, :5], *flags, "--save", "saved")
    second, late, left = replay(gradwire, gradients[:, 5:], *flags, "--load", "saved")
    assert (first["resumed"], second["resumed"]) == (None, {"ranks": 4, "exact": True})
    np.testing.assert_array_equal(np.concatenate([early, late]), results)
    np.testing.assert_array_equal(left, residuals)

    fewer, late, left = replay(gradwire, gradients[:3, 5:], *place, "--load", "saved", "--save", "saved")
    assert fewer["resumed"] == {"ranks": 4, "exact": False}
    given = true_mean(gradients[:, :5]).sum(axis=0) + true_mean(gradients[:3, 5:]).sum(axis=0)
    assert relative_error(early.sum(axis=0) + late.sum(axis=0) + left.mean(axis=0), given) < 1e-5


def test_checkpoints_that_cannot_be_used(gradwire):
    save(gradwire, gaussian(2, 1, 10))
    assert gradwire.error(*REPLAY, "--load", "absent", ranks=2) == "--load 'absent' holds no checkpoint"
    assert "cannot make the directory 'in0.npy'" in gradwire.error(*REPLAY, "--save", "in0.npy")
    assert sorted(path.name for path in gradwire.folder.iterdir()) == ["in0.npy", "in1.npy"]


@pytest.mark.parametrize("place", [CPU, CUDA_NCCL], ids=["cpu", "cuda-nccl"])
def test_rollback_leaves_no_trace_of_a_step(gradwire, place):
    gradients = gaussian(3, 4, 50_000)
    gradients[2, 3, 11] = np.inf
    flags = (*place, "--exchange", "sharded")
    report, results, residuals = replay(gradwire, gradients, *flags)
    assert (report["rollback"], report["skipped_steps"]) == (True, 1)
    assert np.isnan(results[3]).all()
    np.testing.assert_array_equal(residuals, replay(gradwire, gradients[:, :3], *flags)[2])


def test_only_skipped_steps_give_no_error_figure(gradwire):
    report, _, _ = replay(gradwire, np.full((1, 2, 5), np.nan, np.float32), *CPU)
    assert (report["error"], report["sum_error"], report["skipped_steps"]) == (None, None, 2)


def test_the_dense_exchange_gives_the_mean(gradwire):
    gradients = gaussian(3, 3, 30_000)
    report, results, residuals = replay(gradwire, gradients, "--exchange", "dense", *CPU)
    assert relative_error(results, true_mean(gradients)) < 1e-6
    assert not residuals.any()
    assert report["bytes_sent"] == pytest.approx(report["dense_bytes"], rel=1e-3)


def test_more_bits_give_less_error(gradwire):
    gradients = gaussian(2, 4, 100_000)
    low, high = (replay(gradwire, gradients, "--bits", bits, *CPU)[0] for bits in (0.5, 4))
    assert high["error"] < low["error"] / 4
    assert high["bytes_sent"] == pytest.approx(8 * low["bytes_sent"], rel=0.02)


def test_what_the_guard_drops_is_reported(gradwire):
    gradients = gaussian(2, 21, 50_000)
    gradients[1, 10] *= 1000
    guarded, _, _ = replay(gradwire, gradients, "--guard", *CPU)
    unguarded, results, residuals = replay(gradwire, gradients, *CPU)
    assert guarded["guard_clips"] > 0
    assert 0 < guarded["dropped_norm"] < np.linalg.norm(gradients[1, 10])
    assert step_errors(guarded)[20] < 1.5 * step_errors(guarded)[9] < step_errors(unguarded)[20]
    assert (unguarded["guard"], unguarded["dropped_norm"]) == (False, 0)
    assert conservation_error(gradients, results, residuals) < 1e-5


@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 5)], ids=str)
def test_tiny_shapes(gradwire, shape):
    gradients = gaussian(2, *shape)
    report, results, residuals = replay(gradwire, gradients, *CPU)
    np.testing.assert_allclose(results, true_mean(gradients), rtol=1e-6)
    assert not residuals.any()
    assert report["error"] < 1e-6


def test_the_table_shows_what_the_document_does(gradwire):
    report, _, _ = replay(gradwire, gaussian(2, 3, 50_000), *CPU)
    lines = gradwire.text(*REPLAY, *CPU, ranks=2).splitlines()
    table = np.array([line.split() for line in lines[1:4]], float)
    np.testing.assert_allclose(table, [list(step.values()) for step in report["per_step"]], rtol=1e-3)
    assert any("2 ranks on cpu over mpi" in line for line in lines)


@pytest.mark.parametrize("shape", [(5, 10), (4, 11)], ids=["steps", "elements"])
def test_ranks_with_different_shapes(gradwire, shape):
    save(gradwire, [np.ones((4, 10)), np.ones(shape), np.ones((4, 10))])
    assert gradwire.error(*REPLAY, ranks=3).endswith(f"(4, 10) on ranks 0, 2; {shape} on rank 1")


def test_a_lone_rank_needs_no_temporary_folder(gradwire):
    """Open MPI's would be the same for all lone ranks, which then could not run side by side."""
    save(gradwire, gaussian(1, 2, 10))
    unusable = {"OMPI_MCA_orte_tmpdir_base": str(gradwire.folder / "in0.npy/tmp")}
    assert gradwire.json(*REPLAY, *CPU, env=unusable)["steps"] == 2


def test_a_file_is_missing_on_one_rank(gradwire):
    save(gradwire, gaussian(3, 2, 10))
    (gradwire.folder / "in1.npy").unlink()
    assert gradwire.error(*REPLAY, ranks=3) == "rank 1: cannot read 'in1.npy': No such file or directory"


@pytest.mark.parametrize("flag", ["--save", "--load"])
def test_a_url_is_not_made_as_a_folder(gradwire, flag):
    save(gradwire, gaussian(2, 2, 10))
    assert "'s3://bucket/run' is a URL" in gradwire.error(*REPLAY, *CPU, flag, "s3://bucket/run", ranks=2)
    assert sorted(path.name for path in gradwire.folder.iterdir()) == ["in0.npy", "in1.npy"]


def test_a_late_failure_on_one_rank_leaves_all_files_as_they_were(gradwire):
    gradients = gaussian(2, 5, 10).astype(np.float64)
    gradients[1, 4, 7] = 1e300
    save(gradwire, gradients)
    (gradwire.folder / "out0.npy").write_text("old")
    message = gradwire.error(*REPLAY, *CPU, ranks=2)
    assert message == "rank 1: cannot read 'in1.npy': the value 1e+300 at index (4, 7) does not fit float32"
    assert sorted(path.name for path in gradwire.folder.iterdir()) == ["in0.npy", "in1.npy", "out0.npy"]
    assert (gradwire.folder / "out0.npy").read_text() == "old"


def test_a_stack_of_matrices_is_shaped_by_them_and_its_health_is_reported(gradwire):
    gradients = gaussian(3, 12, 150 * 200).reshape(3, 12, 150, 200)
    gradients[..., ::3] *= 1000
    save(gradwire, gradients)

    def quiet_residual(*flags):
        report = gradwire.json(*REPLAY, *CPU, *flags, ranks=3)
        results = np.load(gradwire.folder / "out0.npy")
        residuals = np.stack([np.load(gradwire.folder / f"left{rank}.npy") for rank in range(3)])
        assert (results.shape, residuals.shape) == ((12, 150, 200), (3, 150, 200))
        assert conservation_error(gradients, results, residuals) < 1e-5
        return report, residuals[..., 1::3].std()

    report, shaped = quiet_residual()
    assert report["shaped"]
    assert report["health"]["gradient_norm"] == pytest.approx(np.linalg.norm(gradients[0, -1]), 1e-4)
    report, unshaped = quiet_residual("--no-shaping")
    assert not report["shaped"] and report["health"] is None
    assert shaped < 1.5 < 3 < unshaped
