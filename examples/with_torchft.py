"""Three replicas under torchft. One of them dies, and is started again while the others go on.

python examples/with_torchft.py

torchft serves the weights on all interfaces. To keep that on this machine, run it on an emulated host:

launch/cluster --hosts 1 --rate 10gbit -- python examples/with_torchft.py
"""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from typing import Any

import torch
import torchft
from torchft.coordination import LighthouseServer

import gradwire.torch.torchft
import toy

LIGHTHOUSE = "127.0.0.1:29510"
REPLICAS, STEPS = 3, 40


def serve() -> None:
    _lighthouse = LighthouseServer(
        LIGHTHOUSE, min_replicas=2, join_timeout_ms=5000, heartbeat_timeout_ms=1000
    )
    signal.pause()


def train(number: int, dies_at: int = STEPS) -> None:
    torch.set_num_threads(1)
    network = toy.model()
    adam = torch.optim.AdamW(network.parameters(), lr=3e-3)

    def load(state: dict[str, Any]) -> None:
        network.load_state_dict(state["network"])
        adam.load_state_dict(state["adam"])

    # Under torchrun, the Manager would find this store, its rank and the replica's size by itself.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = {"store_addr": "127.0.0.1", "store_port": store.port, "rank": 0, "world_size": 1}

    manager = gradwire.torch.torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=10)),
        load_state_dict=load,
        state_dict=lambda: {"network": network.state_dict(), "adam": adam.state_dict()},
        min_replica_size=2,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        **place,
    )
    model = gradwire.torch.torchft.DistributedDataParallel(network)
    handle = gradwire.torch.torchft.attach(manager, model, bits=1.0)
    optimizer = torchft.Optimizer(manager, adam)

    while True:
        optimizer.zero_grad()  # It waits for the quorum, and heals this replica if it is behind.
        step = manager.current_step()
        if step >= STEPS and not manager.errored():
            break
        inputs, labels = toy.samples(64, seed=1 + step * REPLICAS + number)
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()  # It does nothing if a replica was lost.

        if dies_at <= step < STEPS:
            os.kill(os.getpid(), signal.SIGKILL)
        if manager.num_participants() < REPLICAS:
            time.sleep(0.5)  # Real steps take longer. These would all be over before the restart.

    inputs, labels = toy.samples(1024, seed=0)
    accuracy = (network(inputs).argmax(1) == labels).float().mean()
    checksum = sum(weight.detach().double().sum() for weight in network.parameters())
    stats = handle.stats()
    sent = f"sent {stats.bytes_sent} bytes in place of {stats.dense_bytes} in {stats.steps} steps"
    print(f"replica {number}: accuracy {accuracy:.2f}, {sent}, checksum {checksum:.17g}", flush=True)
    manager.shutdown()


def main() -> None:
    def start(work: Any, *arguments: object) -> multiprocessing.process.BaseProcess:
        process = multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True)
        process.start()
        return process

    lighthouse = start(serve)
    replicas = [start(train, 0), start(train, 1), start(train, 2, STEPS // 4)]
    replicas.pop().join()
    replicas.append(start(train, 2))
    for replica in replicas:
        replica.join()
    lighthouse.kill()
    if any(replica.exitcode != 0 for replica in replicas):
        raise SystemExit("a replica has failed")


if __name__ == "__main__":
    main()
