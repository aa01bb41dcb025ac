"""Keeps one model's Sharer true to the weights, which torchft heals without it."""

import logging
import struct
from typing import NamedTuple

import torch

from gradwire import Error, ErrorCode, Regrouped
from gradwire.torch._handle import Handle
from gradwire.torch._process_group import current_stream
from gradwire.torch._torchft.link import Link, is_lost_peer
from gradwire.torch._torchft.sharer import QuorumSharer

_LOG = logging.getLogger("gradwire")


class Mark(NamedTuple):
    """Names a state of the weights. torchft's step alone does not: a replica that was frozen may commit a
    step which the others have given up, and have taken again without it.
    """

    step: int
    quorum: int  # The one in which that step was committed.


class Member:
    """This replica's Sharer, and which weights its residuals belong to."""

    def __init__(self, sharer: QuorumSharer, handle: Handle, scaler: torch.amp.GradScaler | None) -> None:
        self.sharer = sharer
        self.device = torch.device(sharer.device)
        self.regrouped: Regrouped | None = None
        self._handle = handle
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._mark: Mark | None = None
        self._refused: Mark | None = None  # What the weights would be had the last step been committed.

    def before_quorum(self, weights: Mark) -> None:
        if self._mark is None:
            self._mark = weights

    def join(self, link: Link, weights: Mark) -> bool:
        """Collective, after healing. Tells whether this replica may keep its weights.

        If the replicas have different ones, or one is lost, the Sharer is left with a failure.
        """
        assert self._mark is not None
        self._handle._update(for_checkpoint=True)
        try:
            rows = link.gather([*weights, *self._mark, *self._scaling()])
        except Error as error:
            self.sharer.failure = error
            return True
        self._scale_as(min(row[4:] for row in rows))
        marks = {row[:2] for row in rows}
        if len(marks) > 1:
            self.sharer.failure = RuntimeError("the replicas have committed different steps, and must heal")
            return weights == max(marks)

        # The residuals can catch up by one step, with the help of a replica that has committed it.
        can_catch_up = weights == self._refused and any(row[2:4] == weights for row in rows)
        afresh = weights != self._mark and not can_catch_up
        try:
            found = self.sharer.join(link, afresh=afresh, stream=current_stream(self.device))
        except Error as error:
            # A newcomer with other options must not end the job of those that have been training.
            is_newcomers = error.code == ErrorCode.MISMATCH and self.regrouped is not None
            if not is_newcomers and not is_lost_peer(error):
                raise
            self.sharer.failure = error
            return True
        self._handle._outcome.resumed()
        self.regrouped, self._mark, self._refused = found, weights, None
        _LOG.info("gradwire: %d replicas at step %d: %s", self.sharer.ranks, weights.step, found)
        return True

    def confirm(self) -> None:
        """Collective, before the vote. If this replica's result is of no use, the Sharer has a failure."""
        is_cut_short = self.sharer.is_in_step
        stream = self._handle._settled_stream()
        if is_cut_short and self.sharer.failure is None:
            self.sharer.failure = RuntimeError("the backward pass did not finish")
        self.sharer.confirm(stream)

    def conclude(self, step: Mark, *, committed: bool) -> None:
        """After the vote on the step that would lead to these weights."""
        self.sharer.conclude(committed=committed, stream=current_stream(self.device))
        if committed:
            self._mark, self._refused = step, None
        elif self._refused is None:  # Until a regroup succeeds, later steps send nothing.
            self._refused = step

    def _scaling(self) -> tuple[int, int]:
        """The bits of the loss scale, and the steps since it last changed. Both are 0 without a scaler."""
        if self._scaler is None:
            return 0, 0
        state = self._scaler.state_dict()
        return struct.unpack("q", struct.pack("d", state["scale"]))[0], state["_growth_tracker"]

    def _scale_as(self, scaling: tuple[int, ...]) -> None:
        """A failed step may overflow on some replicas only, and torchft heals none that are level."""
        bits, steps = scaling
        if self._scaler is not None and bits != 0:
            (scale,) = struct.unpack("d", struct.pack("q", bits))
            self._scaler.load_state_dict(
                self._scaler.state_dict() | {"scale": scale, "_growth_tracker": steps}
            )
