"""The host files of launch/mpirun. Invented names go only to stand-ins for mpirun or ssh."""

import os
import shlex
import subprocess

import pytest
from launching import DESCRIBE, LOG_IN, MPIRUN, descriptions, on_host0, variables, write_script


@pytest.fixture
def hand_over(start, tmp_path):
    """Starts the launcher on a host file's text. Its mpirun keeps its own arguments and host file."""
    (tmp_path / "tmp").mkdir()
    write_script(
        tmp_path / "mpirun",
        '[ "$1" != --version ] || exit; printf "%s\\0" "$@" >arguments; '
        'while [ "$1" != --hostfile ]; do shift; done; cat "$2" >handed',
    )

    def run(text, *options):
        (tmp_path / "hosts").write_bytes(text.encode())
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path / "tmp")}
        return start([MPIRUN, "--hostfile=hosts", *options, "printenv", "GROUP_RANK"], env=env)

    yield run
    assert list((tmp_path / "tmp").iterdir()) == []


LIMITS = [
    form.format(word, dash)
    for form in ("max{1}{0}", "{0}{1}max")
    for word in ("slots", "cpu", "count")
    for dash in "-_"
]


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("a slots=2\nb", "a a b b b"),
        ("a cpu=2\nb count=01\n", "a a b"),
        ("a slots=2 max_slots=4\nb max-slots=4 slots=1\n", "a a b"),
        (
            "".join(f"h{i} {limit}=1\n" for i, limit in enumerate(LIMITS)),
            " ".join(f"h{i}" for i in range(12)),
        ),
        ("a\nb\na\nB\n", "a a b b"),
        ("a slots=3\na\n", "a a a a"),
        ("a slots=0\nb slots=1\nc\n^c\n", "b"),
        ("w.0.invalid slots=1\nw.1.invalid slots=1\n", "w.0.invalid w.1.invalid"),
        ("192.0.2.1 slots=1\n2001:db8::1 slots=1\n7 slots=1\n", "192.0.2.1 2001:db8::1 7"),
        ("# x /*\n// y\na slots=1 // z\n/* b\nc # */ d slots=1 /* e */ # f\n", "a d"),
        ("\ufeff\ta\fslots \t= 2 \r\n\r\nb slots=1\rc slots=1 spare", "a a b c"),
        ("rank 0=a slot=0\nrank 1 = a slot=1:0-2\n", "a a"),
    ],
)
def test_every_form_gives_its_ranks(hand_over, tmp_path, text, ranks):
    hand_over(text, "--ranks-per-host=3").output()
    assert (tmp_path / "handed").read_text().splitlines() == ranks.split()
    assert (tmp_path / "arguments").read_text().split("\0")[:2] == ["-np", str(len(ranks.split()))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# none\n", "names no host"),
        ("a slots=0\n", "names no host that has a slot"),
        ("a\n\nb 4\n", "hosts, line 3: expected NAME or NAME slots=K, not 'b 4'"),
        ("# racks\ra\rb 4\r", "line 3: expected NAME"),
        ("a:4\n", "line 1: expected NAME"),
        ("a,b\n", "line 1: expected NAME"),
        ("a slot=4\n", "line 1: expected NAME"),
        ("-oProxyCommand\n", "line 1: expected NAME"),
        ("ann@-oProxyCommand\n", "line 1: expected NAME"),
        ("a username=-o\n", "no user name like '-o'"),
        ("a slots=-1\n", "line 1: slots must be a whole number from 0 to 1024, not '-1'"),
        ("a slots=\n", "line 1: slots must be a whole number"),
        ("a max_slots=1025\n", "line 1: max_slots must be a whole number from 0 to 1024"),
        ("a port=0\n", "line 1: port must be a whole number from 1 to 65535"),
        ("a slots=2 cpu=3\n", "line 1: the slots are given twice"),
        ("a slots=4 max_slots=2\n", "line 1: a has 4 slots, but at most 2"),
        ("a slots=2\r\na slots=2\r\n", "line 2: a is on line 1 too"),
        ("+n0 slots=2\n", "+n0 is a place in an allocation"),
        ("a\n/* b\nc\n", "ends inside a /* comment"),
        ("a\0\n\0", "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused(hand_over, text, cause):
    assert cause in hand_over(text).refusal()


def test_a_large_job_has_no_large_argument(hand_over, tmp_path):
    names = [f"worker-{i}.{'x' * 60}.{'y' * 60}.invalid" for i in range(512)]
    hand_over("".join(f"{name} slots=8\n" for name in names)).output()
    assert (tmp_path / "handed").read_text().splitlines() == [name for name in names for _ in range(8)]
    arguments = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert sum(map(len, arguments)) < 8192

    sizes = {"OMPI_COMM_WORLD_SIZE": "4096", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
    for rank in (0, 7, 8, 4095):
        place = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_LOCAL_RANK": str(rank % 8)}
        assert int(subprocess.check_output(arguments[-3:], env=os.environ | sizes | place)) == rank // 8


def test_other_hosts_are_not_told_that_the_master_is_localhost(hand_over, tmp_path):
    hand_over("localhost\nb\n").output()
    assert f"MASTER_ADDR={os.uname().nodename}" in (tmp_path / "arguments").read_text().split("\0")


@pytest.mark.parametrize("this_host", ["10.0.0.1", "localhost", "head.invalid"])
def test_open_mpi_gets_the_names_users_and_ports(namespaces, start, tmp_path, this_host):
    """The names are long and differ only after the first dot. The launching host goes by an alias."""
    gpu = "a-node-whose-name-is-as-long-as-kubernetes-makes-them-gpu"
    (tmp_path / "hosts").write_text(
        f"ann@{gpu}.2 max_slots=2\n{this_host}\n{gpu}.1 port=2222 username=bob\n{this_host}\n"
    )
    write_script(
        tmp_path / "ssh",
        f"""while [ "${{1#-}}" != "$1" ]; do shift; done
        login=$1; shift
        case $login in *gpu.?) host=host${{login##*.}};; *) host=host0;; esac
        if [ "$1" = -p ]; then login=$login:$2; shift 2; fi
        echo $login >>{shlex.quote(str(tmp_path / "logins"))}
        {LOG_IN} $host "$@" """,
    )
    names = f"printf '10.0.0.1 head.invalid\\n10.0.0.2 {gpu}.1\\n10.0.0.3 {gpu}.2\\n' >>/etc/hosts"
    line = shlex.join(map(str, [MPIRUN, "--hostfile", "hosts", *DESCRIBE]))
    start(on_host0(f'{names}; PATH="$PWD:$PATH" {line}')).output()

    ranks = descriptions(tmp_path)
    assert [rank["host"] for rank in ranks] == ["host2", "host2", "host0", "host0", "host1"]
    assert variables(ranks, "GROUP_RANK", "LOCAL_RANK") == [
        tuple(pair) for pair in ("00", "01", "10", "11", "20")
    ]
    assert {rank["master"] for rank in ranks} == {"10.0.0.3"}
    logins = set((tmp_path / "logins").read_text().splitlines())
    assert {f"ann@{gpu}.2", f"bob@{gpu}.1:2222"} <= logins
