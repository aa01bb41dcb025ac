"""The jobs of test_torchft.py. Each runs in a network namespace, and forks its replicas there."""

import contextlib
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft
from ranks import heap_bytes
from torchft.coordination import LighthouseServer
from torchft.manager import WorldSizeMode

import gradwire
from gradwire.torch import torchft as adapter
from gradwire.torch._process_group import Connections
from gradwire.torch._torchft import link, nccl

REPLICAS = 3
LIGHTHOUSE = "127.0.0.1:29510"
TIMEOUT = timedelta(seconds=30)
NCCL_TIMEOUT = timedelta(seconds=15)  # The peers of an aborted replica wait for all of it.
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

_context = multiprocessing.get_context("fork")


def on_replicas(body, *arguments, shards=1, replicas=REPLICAS, min_replicas=REPLICAS, doomed=None):
    """The result of body(replica's number, shard, ...) in each process, those of one replica together.

    The processes of the replica `doomed` are killed as soon as they have given theirs.
    """
    results = _context.SimpleQueue()

    def work(number, shard):
        torch.set_num_threads(1)
        os.environ["NCCL_HOSTID"] = f"replica-{number}-{shard}"
        try:
            results.put((number, shard, body(number, shard, *arguments)))
        except BaseException:
            results.put((None, None, traceback.format_exc()))
        if number == doomed:
            signal.raise_signal(signal.SIGKILL)
        signal.pause()  # Its peers may still need its store and its connections.

    places = [(number, shard) for number in range(replicas) for shard in range(shards)]
    for place in places:
        _context.Process(target=work, args=place).start()
    _lighthouse = LighthouseServer(
        LIGHTHOUSE, min_replicas, join_timeout_ms=20_000, heartbeat_timeout_ms=2000
    )
    found = {}
    for _ in places:
        number, shard, result = results.get()
        assert number is not None, result
        found[number, shard] = result
    return [found[place] for place in places]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(96, 128), torch.nn.Linear(128, 8)
        self.rare = torch.nn.Parameter(torch.zeros(8))

    def forward(self, inputs, uses_rare):
        outputs = self.last(self.first(inputs).relu())
        return ((outputs + self.rare if uses_rare else outputs) - inputs[:, :8]).square().mean()


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def manager_of(number, group, load=None, save=None, shard=0, shards=1, **options):
    """Also starts the default group, of the replica's own ranks."""
    if not dist.is_initialized():
        store = dist.TCPStore("127.0.0.1", 29600 + number, is_master=shard == 0, wait_for_workers=False)
        backend = "nccl" if type(group) is torchft.ProcessGroupNCCL else "gloo"
        dist.init_process_group(backend, store=store, rank=shard, world_size=shards)
    place = {"store_addr": "127.0.0.1", "store_port": 29600 + number, "rank": shard, "world_size": shards}
    place |= {"hostname": "localhost", "lighthouse_addr": f"http://{LIGHTHOUSE}", "replica_id": str(number)}
    return adapter.Manager(group, load, save, 2, timeout=2 * TIMEOUT, **place, **options)


class Replica:
    """It keeps the books for one matrix, with gradients from a plain copy of the model."""

    def __init__(self, number, shard, device, shards=1, bits=1.0, group=None, scaler=None, exchange="gather"):
        self.number, self.shard, self.shards, self.device = number, shard, shards, device
        self.group = group or (
            torchft.ProcessGroupGloo(TIMEOUT) if device == "cpu" else torchft.ProcessGroupNCCL(NCCL_TIMEOUT)
        )
        self.manager = manager_of(number, self.group, self.load, self.weights, shard, shards)
        self.network, self.plain = Network().to(device), Network().to(device)
        if shards == 1:
            self.model = adapter.DistributedDataParallel(self.network, bucket_cap_mb=0.001)
        else:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(device, (shards,))
            fully_shard(self.network.first, mesh=mesh)
            self.model = fully_shard(self.network, mesh=mesh)
        self.handle = adapter.attach(self.manager, self.model, bits, scaler, exchange=exchange)
        self.optimizer = torchft.Optimizer(self.manager, torch.optim.SGD(self.network.parameters(), lr=0.1))
        self.owed = {}  # For each step, this replica's last gradient less the result, both after clipping.
        self.changes = []

    def weights(self):
        return [local(each.detach()).cpu().clone() for each in self.network.parameters()]

    def load(self, weights):
        for parameter, weight in zip(self.network.parameters(), weights, strict=True):
            local(parameter.detach()).copy_(weight)

    def meet(self, participants=None):
        """Asks for quorums until one is sound, and has so many replicas."""
        while True:
            before = self.manager.regrouped
            self.optimizer.zero_grad()
            has_failed = torch.tensor(int(self.manager.errored() is not None), device=self.device)
            if self.shards > 1:  # The shards must take the same way, and only one may have failed.
                dist.all_reduce(has_failed)
            if has_failed:
                assert not self.manager.should_commit()
                continue
            if (now := self.manager.regrouped) is not before:
                self.changes.append((self.manager.current_step(), now.behind, now.fresh))
            if participants in (None, self.manager.num_participants()):
                return
            time.sleep(0.05)

    def step(self, *, refuses=False, before_vote=lambda: None):
        step = self.manager.current_step()
        inputs = torch.randn(16, 96, generator=torch.Generator().manual_seed(REPLICAS * step + self.number))
        inputs, uses_rare = inputs.to(self.device), self.shards > 1 or (self.number == 0 and step % 2 == 1)
        for copy, parameter in zip(self.plain.parameters(), self.network.parameters(), strict=True):
            copy.data.copy_(parameter.full_tensor() if self.shards > 1 else parameter)
        (own,) = torch.autograd.grad(self.plain(inputs, uses_rare), self.plain.first.weight)

        self.model(inputs, uses_rare).backward()
        factor = (1.0, 0.5, 0.8)[step % 3]
        result = local(self.network.first.weight.grad)
        self.owed[step] = (factor * (own.chunk(self.shards)[self.shard] - result)).cpu().numpy()
        for parameter in self.network.parameters():
            parameter.grad.mul_(factor)
        if refuses:
            self.manager.report_error(RuntimeError("this replica refuses the step"))
        before_vote()
        self.optimizer.step()

    def fail_in_backward(self):
        """The first of DDP's buckets has been started by then."""

        def fail(_):
            raise torch.OutOfMemoryError("in mid-pass")

        with self.network.first.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            self.model(torch.ones(16, 96), False).backward()
        self.optimizer.step()
        self.model._update_process_group(self.model.process_group)  # It resets DDP.

    def cut_connections(self):
        if self.device == "cpu":
            peers = [peer for peer in range(REPLICAS) if peer != self.group.parent.rank()]
            Connections(self.group.parent).fail(peers)
        if isinstance(self.group, torchft.ProcessGroupNCCL):
            self.group.abort()

    def report(self):
        residual = self.handle.residual("first.weight").numpy()
        names = [name for name, _ in self.network.named_parameters()]
        usual = self.handle._sharer.usual_factors()[list(self.handle.budget().tensors).index("first.weight")]
        return {
            "weights": {name: each.numpy() for name, each in zip(names, self.weights(), strict=True)},
            "owed": sum(self.owed.values()),
            "held": usual * residual,
            "changes": self.changes,
        }


def usage():
    """Open descriptors, threads, and the bytes that malloc has handed out after a collection."""
    counts = [len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")]
    return [*counts, heap_bytes()]


def _with_refused_steps(number, shard, device, shards):
    replica = Replica(number, shard, device, shards)
    is_last_shard = shard == shards - 1  # Only its fault shows; the vote tells the other shards.
    for attempt in range(9):
        replica.meet()
        if attempt == 6 and number == 1 and is_last_shard:
            replica.cut_connections()
        replica.step(refuses=is_last_shard and (attempt == 4 or (attempt, number) == (1, 0)))
    replica.meet()
    return replica.report() | {"steps": replica.manager.current_step()}


def with_refused_steps(device, shards):
    return on_replicas(_with_refused_steps, device, shards, shards=shards)


class LikeNccl(torchft.ProcessGroupNCCL):
    """gloo's connections, on which gradwire takes the way that it would on NCCL's."""

    def __init__(self):
        torchft.process_group.ProcessGroupWrapper.__init__(self, TIMEOUT)
        self.deadlines, self.leaves_garbage = [], False
        gather = nccl.WatchedNccl.all_gather

        def all_gather(collectives, data, stream):
            gather(collectives, data, stream)
            if self.leaves_garbage:
                data.numpy()[:] = 0

        def all_to_all(outputs, inputs, group):
            sizes, whole = [len(each) for each in outputs], torch.cat(outputs)
            dist.all_to_all_single(whole, torch.cat(inputs), sizes, [len(each) for each in inputs], group)
            for output, part in zip(outputs, whole.split(sizes), strict=True):
                output.copy_(part)

        link._nccl_on, dist.all_to_all, nccl.WatchedNccl.all_gather = nccl.WatchedNccl, all_to_all, all_gather
        nccl.WatchedNccl._on = lambda *_: contextlib.nullcontext()
        nccl.stream_timeout = lambda abort, _: self.deadlines.append(abort)

    def _create_pg(self, *place):
        self._errored = None
        return torchft.ProcessGroupGloo._create_pg(self, *place)


def _with_an_abort(number, shard, is_overdue):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As torchrun does.
    group, scaler = LikeNccl(), torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.scale(torch.ones(1))  # It makes its scale at first use.
    replica = Replica(number, shard, "cpu", group=group, scaler=scaler)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    replica.meet()
    replica.step()

    replica.meet()
    group.leaves_garbage = number == 0

    def pass_deadline():
        group.deadlines[-1]()
        assert link.is_connected(group), "a slow abort could take the next quorum's connections"

    abort = pass_deadline if is_overdue else replica.cut_connections
    replica.step(before_vote=abort if number == 1 else lambda: None)
    group.leaves_garbage, old_deadline = False, group.deadlines[-1]
    old = weakref.ref(replica.handle._sharer._link._collectives)
    scaler.update(1.0 if number == 0 else 2.0)  # As if only the garbage had overflowed.
    replica.meet()
    assert scaler.get_scale() == 1
    old_deadline()
    replica.step()
    gc.collect()
    assert old() is None

    replica.meet()
    report = replica.report() | {"steps": replica.manager.current_step()}
    group.leaves_garbage = True
    with pytest.raises(gradwire.Error):  # Without an abort, a wrong message is a mistake.
        replica.step()
    return report


def with_an_abort(is_overdue):
    return on_replicas(_with_an_abort, is_overdue)


def _with_a_fork(number, shard, device, shards, others_go_on, frozen):
    replica = Replica(number, shard, device, shards, bits="auto")
    for step in range(3):
        replica.meet(REPLICAS)
        replica.step(refuses=step == 2 and number != 2)
    if number == 2:
        frozen[shard] = os.getpid()
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        replica.meet(2)
        if others_go_on:
            replica.step()
    if number == 0:
        while not frozen[shard] or Path(f"/proc/{frozen[shard]}/stat").read_text().rsplit(") ")[-1][0] != "T":
            time.sleep(0.01)
        os.kill(frozen[shard], signal.SIGCONT)
    for _ in range(2):
        replica.meet(REPLICAS)
        replica.step()
    return replica.report()


def with_a_fork(device, shards, others_go_on):
    frozen = _context.RawArray("i", shards)
    return on_replicas(_with_a_fork, device, shards, others_go_on, frozen, shards=shards, min_replicas=2)


def _with_a_death(number, shard, device, all_have_met, have_gone_on):
    if number == 3:
        have_gone_on.wait()
    replica = Replica(number, shard, device, shards=2, exchange="sharded")
    if number != 3:
        for _ in range(3):
            replica.meet(REPLICAS)
            replica.step()
        replica.meet(REPLICAS)
        all_have_met.wait()
        if number == 2:
            return replica.report()
        replica.step()
        assert replica.manager.current_step() == 3
        replica.meet(2)
        replica.step()
        have_gone_on.set()
    replica.meet(REPLICAS)
    assert replica.handle.route().exchange == "sharded"
    held = replica.report()["held"]
    for _ in range(3):
        replica.step()
        replica.meet(REPLICAS)
    return replica.report() | {"held_at_4": held}


def with_a_death(device):
    signals = _context.Barrier(2 * REPLICAS), _context.Event()
    return on_replicas(_with_a_death, device, *signals, shards=2, replicas=4, min_replicas=2, doomed=2)


def _with_many_quorums(number, shard, device, count, all_have_met):
    """In turn, one replica refuses a step and all lose their connections."""
    os.environ["TOKIO_WORKER_THREADS"] = "2"  # Each of torchft's threads fills a cache of malloc's.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # PyTorch's flight recorder would slowly fill its 2,000 entries.
    gc.freeze()
    gc.disable()
    replica, usages = Replica(number, shard, device), []
    for quorums in (5, count):
        for left in reversed(range(quorums)):  # The last decides whose store holds the connections.
            replica.meet()
            if left % 2 == 1:
                all_have_met.wait()
                replica.cut_connections()
            replica.step(refuses=number == 0)
        replica.meet()
        replica.step()
        replica.meet()
        replica.owed.clear()
        usages.append(usage())
    return len(replica.changes), usages


def with_many_quorums(device, count):
    return on_replicas(_with_many_quorums, device, count, _context.Barrier(REPLICAS))


def _with_mistakes(number, shard):
    if number == 0:
        gloo = torchft.ProcessGroupGloo(TIMEOUT)
        with pytest.raises(ValueError, match="use_async_quorum=False"):
            manager_of(number, gloo, use_async_quorum=True)
        with pytest.raises(ValueError, match="no spares"):
            manager_of(number, gloo, world_size_mode=WorldSizeMode.FIXED_WITH_SPARES)
        with pytest.raises(TypeError, match="ProcessGroupGloo or ProcessGroupNCCL"):
            manager_of(number, dist.group.WORLD)
        with pytest.raises(ValueError, match="static_graph"):
            adapter.DistributedDataParallel(Network(), static_graph=True)

        manager, model = manager_of(number, gloo), adapter.DistributedDataParallel(Network())
        with pytest.raises(RuntimeError, match="would train alone"):
            model(torch.ones(1, 96), True)
        with pytest.raises(RuntimeError, match="attach before the first step"):
            manager.start_quorum()
        with pytest.raises(TypeError, match="DistributedDataParallel or a sharded model"):
            adapter.attach(manager, Network())
        with pytest.raises(ValueError, match="needs rollback"):
            adapter.attach(manager, model, rollback=False)
        sparse = torch.nn.Sequential(torch.nn.Embedding(4, 4, sparse=True), torch.nn.Linear(4, 4))
        with pytest.raises(ValueError, match="sparse gradient"):
            adapter.attach(manager, adapter.DistributedDataParallel(sparse))
        adapter.attach(manager, model)
        with pytest.raises(RuntimeError, match="serves only one"):
            adapter.attach(manager, adapter.DistributedDataParallel(Network()))
        with pytest.raises(RuntimeError, match="no quorum yet"):
            model(torch.ones(1, 96), True).backward()
        with pytest.raises(ValueError, match="give the Manager the model's state"):
            manager.start_quorum()
        manager.shutdown()


def _with_a_wrong_newcomer(number, shard, has_begun, has_left):
    if number == 2:
        has_begun.wait()
        replica = Replica(number, shard, "cpu", bits=2.0)
        with pytest.raises(gradwire.Error, match="ranks disagree on bits"):
            replica.meet()
        replica.manager.shutdown()
        has_left.set()
        return None
    _with_mistakes(number, shard)
    replica = Replica(number, shard, "cpu")
    replica.meet(2)
    replica.fail_in_backward() if number == 0 else replica.step()
    assert replica.manager.current_step() == 0
    while len(replica.changes) < 3:
        replica.meet(2)
        replica.step()
        has_begun.set()
        time.sleep(0.05)
    assert has_left.is_set()
    return replica.report()


def with_mistakes():
    return on_replicas(_with_a_wrong_newcomer, _context.Event(), _context.Event(), min_replicas=2)[:2]


def example():
    """What it prints."""
    sys.path.insert(0, str(EXAMPLES))
    with tempfile.TemporaryFile("a+") as output:
        sys.stdout = output
        runpy.run_path(str(EXAMPLES / "with_torchft.py"), run_name="__main__")
        output.seek(0)
        return output.read()
