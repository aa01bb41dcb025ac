#!/usr/bin/env python3
"""Trains a small GPT on four replicas under torchft, while a seeded schedule kills and freezes them.

    launch/cluster --hosts 4 --rate 1gbit -- bench/churn.py

It prints one JSON object, and fails unless the replicas end with the same bits, every message was applied
once, no replica crashed, training went on within --recovery seconds of each fault being noticed, and the
held-out loss is within --tolerance of an undisturbed run on the same tokens.
"""

import os
import sys

# Rank 0 starts the replicas of all hosts, so the others need not even import PyTorch.
if os.environ.get("RANK", "0") != "0":
    sys.exit()
os.environ.setdefault("RUST_LOG", "warn")  # torchft would write several lines for each step.
os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its thread would go on calling the replicas that were killed.

import argparse
import ctypes
import json
import multiprocessing
import random
import select
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # An optimizer needs it, and a restarted replica should not wait for it.
from torchft.coordination import LighthouseServer

from churning import audit, replica

HOSTS = Path("/dev/shm/cluster")  # launch/cluster keeps each host's namespaces here.
REPLICAS = 4
PATIENCE = 120  # Seconds without a new step, after which the run has failed.

_context = multiprocessing.get_context("fork")


class Event(NamedTuple):
    step: int
    host: int
    kills: bool  # Otherwise it freezes.
    share: float | None  # How far into that step it comes. None is inside the victim's next backward pass.
    seconds: float  # Until the replica is started again, or thawed.


def schedule(flags: argparse.Namespace) -> list[Event]:
    """Some freezes end before the timeout, and others after it. The last tenth of the steps is left alone."""
    draw = random.Random(flags.seed)
    events = [
        Event(
            step=2 + int(0.9 * flags.steps * number / flags.events),
            host=draw.randrange(REPLICAS),
            kills=number % 2 == 0,
            share=draw.random(),
            seconds=flags.timeout * draw.uniform(0.2, 1.8),
        )
        for number in range(flags.events)
    ]
    # Chance might put every fault between two steps, and then none would have to be undone.
    events[:1] = [kill._replace(share=None) for kill in events[:1]]
    # It might also end every freeze before the peers have noticed.
    events[1:2] = [freeze._replace(seconds=3 * flags.timeout) for freeze in events[1:2]]
    return events


def start_on(host: int, work: Callable[[], None]) -> BaseProcess:
    def enter_and_work() -> None:
        for namespace in ("net", "uts"):
            with (HOSTS / f"host{host}" / namespace).open() as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter host{host}")
        os.sched_setaffinity(0, map(int, (HOSTS / f"host{host}" / "cores").read_text().split(",")))
        work()

    process = _context.Process(target=enter_and_work, daemon=True)
    process.start()
    return process


class Run:
    """This process stays free of threads, so that it can fork."""

    def __init__(self, flags: argparse.Namespace, tokens: torch.Tensor, port: int) -> None:
        self.reports: list[audit.Report] = []
        self.crashes = self.freezes_noticed = 0
        self._flags, self._tokens, self._port = flags, tokens, port
        self._reader, self._writer = os.pipe()
        self._unread = b""
        self._steps, self._step_seconds, self._last_news = 0, 0.0, time.monotonic()
        # While a replica is away the others slow down, so that they do not finish without it.
        self._is_short_handed = _context.RawValue(ctypes.c_bool, True)
        self._doomed = _context.RawValue(ctypes.c_int, 0)  # This process dies at its next gradient.
        self._lighthouse = start_on(0, self._serve)
        self._replicas = {host: self._start(host) for host in range(REPLICAS)}

    def play(self, events: list[Event]) -> None:
        try:
            self._await_all()
            for event in events:
                self._read_until(lambda step=event.step: self._steps >= step)  # type: ignore[misc]
                self._disturb(event)
            self._read_until(lambda: len(self.results()) == REPLICAS)
        finally:
            for process in (*self._replicas.values(), self._lighthouse):
                process.kill()
                process.join()

    def results(self) -> list[audit.Report]:
        alive = {process.pid for process in self._replicas.values()}
        return [each for each in self.reports if each["kind"] == "finished" and each["process"] in alive]

    def _disturb(self, event: Event) -> None:
        if self._steps >= self._flags.steps:
            raise RuntimeError("the steps ran out before the events; give more --steps")
        time.sleep((event.share or 0) * self._step_seconds)
        self._is_short_handed.value = True
        victim = self._replicas[event.host]
        assert victim.pid is not None
        if event.share is None:
            self._doomed.value = victim.pid
            victim.join(PATIENCE)
        if victim.is_alive():
            os.kill(victim.pid, signal.SIGKILL if event.kills else signal.SIGSTOP)
        first, end = len(self.reports), time.monotonic() + event.seconds
        if event.kills:  # The next one gets ready meanwhile, which takes seconds on a GPU.
            victim.join()
            self._replicas[event.host] = self._start(event.host, joins_at=end)
        self._read_until(lambda: time.monotonic() >= end)
        if not event.kills:
            os.kill(victim.pid, signal.SIGCONT)
            self.freezes_noticed += any(
                each["kind"] == "refused" or each.get("ranks", REPLICAS) < REPLICAS
                for each in self.reports[first:]
            )
        self._await_all()

    def _await_all(self) -> None:
        """Until all have begun a step together."""
        first = len(self.reports)

        def all_are_in() -> bool:
            together = {each["process"] for each in self.reports[first:] if each.get("ranks") == REPLICAS}
            return len(together) >= REPLICAS

        self._read_until(all_are_in)
        self._is_short_handed.value = False

    def _read_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if time.monotonic() > self._last_news + PATIENCE:
                raise TimeoutError(f"there was no step for {PATIENCE} s after step {self._steps}")
            for host, process in self._replicas.items():
                if not process.is_alive():
                    self.crashes += 1
                    if self.crashes > REPLICAS:
                        raise RuntimeError(f"replicas keep crashing, the last with status {process.exitcode}")
                    self._replicas[host] = self._start(host)
            if select.select([self._reader], [], [], 0.05)[0]:
                *lines, self._unread = (self._unread + os.read(self._reader, 1 << 16)).split(b"\n")
                for line in lines:
                    self._note(json.loads(line))

    def _note(self, report: audit.Report) -> None:
        self.reports.append(report)
        if report["kind"] == "committed" and report["step"] >= self._steps:
            self._step_seconds = min(report["time"] - self._last_news, 1)
            self._steps, self._last_news = report["step"] + 1, report["time"]

    def _serve(self) -> None:
        # The wait for stragglers must outlast a step with a regroup, or one is left out of every quorum.
        timeouts = {"join_timeout_ms": round(1000 * self._flags.timeout), "heartbeat_timeout_ms": 1000}
        _server = LighthouseServer(f"[::]:{self._port}", 2, **timeouts)
        signal.pause()

    def _start(self, host: int, joins_at: float = 0) -> BaseProcess:
        def report(kind: str, **fields: Any) -> None:
            """A short write to a pipe is whole, also if the process is killed."""
            line = json.dumps({"kind": kind, "process": os.getpid(), "time": time.monotonic(), **fields})
            os.write(self._writer, f"{line}\n".encode())
            if kind == "gradient" and self._doomed.value == os.getpid():
                signal.raise_signal(signal.SIGKILL)

        def pause() -> None:
            time.sleep(0.5 if self._is_short_handed.value else 0)

        address = f"http://host0:{self._port}"
        return start_on(
            host, lambda: replica.train(self._flags, self._tokens, address, joins_at, report, pause)
        )


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with gloo, or with NCCL")
    parser.add_argument("--events", type=int, default=20, help="kills and freezes, in turn")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--bits", type=float, default=1.0)
    parser.add_argument("--rate", type=float, default=1e-3, help="the peak learning rate")
    parser.add_argument(
        "--timeout", type=float, default=3.0, help="seconds after which a peer counts as lost"
    )
    parser.add_argument("--tolerance", type=float, default=0.01, help="of the loss, as a share")
    parser.add_argument("--recovery", type=float, default=5.0, help="seconds from a fault to the next step")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    if not (HOSTS / f"host{REPLICAS - 1}").is_dir():
        parser.error(
            f"torchft listens on all interfaces, so run this under launch/cluster --hosts {REPLICAS}"
        )
    return flags


def main() -> None:
    flags = parse_flags()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "eth0")
    tokens = replica.text()
    calm = Run(flags, tokens, port=29510)
    calm.play([])
    rough = Run(flags, tokens, port=29511)
    rough.play(schedule(flags))

    loss, calm_loss = rough.results()[0]["loss"], calm.results()[0]["loss"]
    messages, stalls = audit.audit_messages(rough.reports), audit.stalls(rough.reports)
    crashes = calm.crashes + rough.crashes
    checks = {
        "the replicas ended with different bits": len({each["weights"] for each in rough.results()}) == 1,
        "a message was not applied exactly once": messages["violations"] == 0,
        "too many steps could not be checked": messages["steps_unchecked"] <= flags.events,
        "a replica crashed": crashes == 0,
        "training went on too late": stalls["longest_recovery_seconds"] <= flags.recovery,
        "the loss is too far from the undisturbed one": abs(loss / calm_loss - 1) <= flags.tolerance,
    }
    faults = {"events": flags.events, "freezes_noticed": rough.freezes_noticed, "crashes": crashes}
    print(json.dumps(faults | {"loss": loss, "undisturbed_loss": calm_loss} | messages | stalls))
    sys.exit("; ".join(fault for fault, holds in checks.items() if not holds) or None)


if __name__ == "__main__":
    main()
