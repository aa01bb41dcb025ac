"""Runs examples/*.py, and tests the helper that starts them under any launcher."""

import contextlib
import io
import os
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch")

from frameworks import launched, require
from ranks import TORCHRUN, run_job

from gradwire.torch.launch import _torchrun_variables, init_process_group

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FRAMEWORKS = ("accelerate", "lightning", "transformers")
DISTRIBUTED = sorted(
    {path.stem for path in EXAMPLES.glob("*.py")} - {"toy", "numpy_codec", "with_torchft", "with_torchtitan"}
)


def check_report(output):
    accuracy, sent, dense = re.search(r"accuracy (\S+), sent (\d+) bytes in place of (\d+)", output).groups()
    assert float(accuracy) > 0.4  # Chance gives 0.125.
    assert 0 < int(sent) < int(dense) / 8


def run_main(rank, name):
    with (
        launched(rank),
        mock.patch.dict(os.environ, {"LOCAL_WORLD_SIZE": "2"} if name == "fsdp2" else {}),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    return output.getvalue()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_it_learns_with_few_bytes(ranks_of, name, device):
    framework = name.removeprefix("with_")
    if framework in FRAMEWORKS:
        require(framework)
    if name == "fsdp2":
        import fsdp_rig  # noqa: F401  It skips where PyTorch is too old.
    check_report(ranks_of(4 if name == "fsdp2" else 3, device).run(run_main, name)[0])


def test_the_codec_on_numpy(capsys):
    runpy.run_path(str(EXAMPLES / "numpy_codec.py"), run_name="__main__")
    bits, error = map(float, re.search(r"(\S+) bits.* error of (\S+)", capsys.readouterr().out).groups())
    assert bits <= 1 and 0 < error < 0.2


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_one_script_runs_under_either_launcher_and_imports_no_framework(launcher):
    if launcher == "torchrun":
        command = TORCHRUN
    elif shutil.which("mpirun"):
        command = ["mpirun", "-np", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command.append(sys.executable)
    else:
        pytest.skip("there is no mpirun")
    job = run_job([*command, EXAMPLES / "ddp.py"], deadline=180, PYTHONPROFILEIMPORTTIME="1")
    assert job.returncode == 0, re.sub(r"import time:.*\n", "", job.stderr)
    check_report(job.stdout)
    imported = set(re.findall(r"\| +(\w+)$", job.stderr, re.MULTILINE))
    assert "gradwire" in imported and imported.isdisjoint([*FRAMEWORKS, "pytorch_lightning"])


def test_open_mpi_on_several_hosts_needs_the_first_hosts_name():
    numbers = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    environment = {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()}
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        _torchrun_variables(environment)
    assert _torchrun_variables(environment | {"MASTER_ADDR": "first"}) == {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "2",
        "MASTER_ADDR": "first",
        "MASTER_PORT": "29500",
    }


@pytest.mark.parametrize(
    ("backends", "device"),
    [("cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:nccl2", "cuda:1"), ("cpu:gloo,cuda:gloo", "cpu")],
    ids=["nccl", "nccl2", "gloo"],
)
def test_a_running_group_without_a_named_backend_gives_its_device(backends, device):
    group = {"is_initialized": True, "get_backend": "undefined", "get_backend_config": backends}
    with (
        mock.patch.multiple("torch.distributed", **{k: mock.Mock(return_value=v) for k, v in group.items()}),
        mock.patch.multiple("torch.cuda", is_available=lambda: True, current_device=lambda: 1),
    ):
        assert str(init_process_group()) == device


def test_without_a_launcher_it_does_not_train_alone():
    with pytest.raises(RuntimeError, match="torchrun"):
        _torchrun_variables({})
