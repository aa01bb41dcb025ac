"""The program on the hosts of launch/cluster. The jobs of a test run at once, each on hosts of its own."""

import json
import re
import statistics
from dataclasses import dataclass

import pytest
from launching import WITH_ITS_LIBRARY, cluster, cut_off
from skipping import PROGRAM

HOSTS = 3
COUNTER = "/sys/class/net/eth0/statistics/tx_bytes"


@dataclass(frozen=True)
class Placement:
    device: str
    transport: str
    elements: int  # NCCL doubles small messages with flags, so it gets large ones.
    timeout: int  # Longer than a start-up on a busy machine.

    def bench(self, exchange, elements, calls):
        options = ["--exchange", exchange, "--elements", elements, "--calls", calls, "--no-baseline"]
        where = ["--device", self.device, "--transport", self.transport]
        return [*WITH_ITS_LIBRARY, PROGRAM, "bench", "exchange", *options, *where, "--json"]


placements = pytest.mark.parametrize(
    "placement",
    [Placement("cpu", "mpi", 2**21, 4), Placement("cuda", "nccl", 2**24, 12)],
    ids=["cpu-mpi", "cuda-nccl"],
)


def test_the_program_runs_on_the_library_of_its_mpirun(mpi, namespaces, start):
    info = json.loads(start(cluster(2, *WITH_ITS_LIBRARY, PROGRAM, "info", "--json")).output())
    assert info["mpi"]["version"].startswith(f"Open MPI v{mpi}.")
    assert info["ranks"] == 2


@placements
def test_bytes_sent_agrees_with_the_interface(namespaces, start, tmp_path, placement):
    def run(name, exchange, elements, ranks_per_host=1):
        script = f'"$@" && cat {COUNTER} >{name}.$RANK'
        command = placement.bench(exchange, elements, calls=3)
        job = start(
            cluster(HOSTS, "sh", "-c", script, "sh", *command, rate="10gbit", ranks_per_host=ranks_per_host)
        )
        return name, job, ranks_per_host

    def finish(name, job, ranks_per_host):
        """The row, and the counter of each host."""
        (row,) = json.loads(job.output())["rows"]
        return row, [int((tmp_path / f"{name}.{host * ranks_per_host}").read_text()) for host in range(HOSTS)]

    n = placement.elements
    # An exchange of next to nothing counts what MPI and NCCL send to start up.
    idle = [run("idle", "gather", 1), run("idle-pairs", "two-level", 1, ranks_per_host=2)]
    busy = [run("gather", "gather", n), run("sharded", "sharded", n), run("dense", "dense", n // 4)]
    busy.append(run("two-level", "two-level", n, ranks_per_host=2))

    for name, job, ranks_per_host in busy:
        row, totals = finish(name, job, ranks_per_host)
        _, start_up = finish(*idle[ranks_per_host - 1])
        assert (row["exchange"], row["verified"]) == (name, True)
        counted = [total - overhead for total, overhead in zip(totals, start_up, strict=True)]
        if name == "dense" and placement.transport == "nccl":
            counted = [statistics.mean(counted)]  # NCCL may choose a tree, which loads the hosts unevenly.
        reported = row["bytes_sent"] * row["total_calls"] * ranks_per_host
        print(name, "interface / bytes_sent:", [round(count / reported, 4) for count in counted])
        assert counted == pytest.approx([reported] * len(counted), rel=0.05), name


@placements
def test_every_survivor_reports_a_cut_link(namespaces, start, tmp_path, placement):
    def run(victim, after_bytes):
        stamp = tmp_path / f"cut-{victim}-{after_bytes}"
        cut = (
            f"until [ $(cat {COUNTER}) -ge {after_bytes} ]; do sleep 0.1; done; "
            f"{cut_off(victim)} && touch {stamp.name}"
        )
        # A cut at the start comes after mpirun has started all ranks, and before the victim's MPI_Init.
        meet = (
            f"touch {stamp.name}.$RANK; until [ $(ls {stamp.name}.* | wc -l) = {HOSTS} ]; do sleep 0.1; done"
        )
        script = (
            f'{meet}; if [ $RANK = {victim} ]; then {{ {cut}; }} {"&" if after_bytes else ";"} fi; exec "$@"'
        )
        command = [
            *placement.bench("sharded", placement.elements, calls=10**6),
            "--timeout",
            placement.timeout,
        ]
        return victim, stamp, start(cluster(HOSTS, "sh", "-c", script, "sh", *command))

    # Dozens of steps. mpirun is on host 0, so without that host the survivors have no launcher either.
    mid_run = 4 * placement.elements
    for victim, stamp, job in [run(2, 0), run(2, mid_run), run(0, mid_run)]:
        status = job.wait()
        print(stamp.name, job.stderr)
        assert stamp.exists(), "the job ended before its link was cut"
        assert (status, job.stdout, job.processes()) == (1, "", [])
        for survivor in set(range(HOSTS)) - {victim}:
            assert re.search(rf"^gradwire: rank {survivor}: .*peer", job.stderr, re.MULTILINE)
        # Far below the minutes after which TCP gives up, and far above what a busy machine adds.
        assert job.files[2].stat().st_mtime - stamp.stat().st_mtime < placement.timeout + 30
