"""Holds back a signal whose handler saves a checkpoint, until the ranks are between two steps."""

import signal
from collections.abc import Callable
from types import FrameType

import torch
import torch.distributed as dist


class HeldSignal:
    """Takes the place of `handler` until someone else installs one."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._number, self._handler = number, handler
        self._has_come = False
        signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._has_come = True

    def release_together(self, device: torch.device) -> None:
        """Collective over the whole job. All ranks run the handler if any has had the signal."""
        count = torch.tensor(float(self._has_come), device=device)
        dist.all_reduce(count)
        self._has_come |= count.item() > 0
        self.release()

    def release(self) -> None:
        """Local. Runs the handler if this rank has had the signal."""
        if self._has_come:
            self._handler(self._number, None)
            self._has_come = False  # Only now, since this rank's own signal may have come meanwhile.
