"""Finds out whether all ranks have come to a save, without a collective that could hang if they have not."""

import secrets
import time

import torch.distributed as dist

from gradwire.torch import _torch_private

PATIENCE = 20.0  # Seconds for which rank 0 waits for the others. A scheduler may allow only 30 for a save.
_ALL = "all"


class RollCall:
    """It runs over the job's store. The n-th call of each rank belongs to the n-th of rank 0."""

    def __init__(self) -> None:
        """Collective over the whole job."""
        prefix = [f"gradwire-{secrets.token_hex(8)}/"]
        dist.broadcast_object_list(prefix, src=0)
        self._store = dist.PrefixStore(prefix[0], _torch_private.group_store(dist.group.WORLD))
        self._calls = 0

    def all_are_here(self, step: int, *, in_haste: bool) -> bool:
        """All that call get the same answer. Rank 0 waits for PATIENCE, and so do others that are in haste.

        The rest wait for rank 0 until the store's timeout, since it often has more to do before a save.
        """
        is_first = dist.get_rank() == 0
        patience = PATIENCE if is_first or in_haste else self._store.timeout.total_seconds()
        while True:
            self._calls += 1
            answer = self._answer(str(self._calls), step, time.monotonic() + patience)
            # A call that failed two or more steps ago is one that this rank never made.
            if answer == _ALL or int(answer) >= step - 1:
                return answer == _ALL

    def _answer(self, key: str, step: int, deadline: float) -> str:
        """The first to know sets it: _ALL, or else the step at which it gave up."""
        is_last = self._store.add(f"{key}/present", 1) == dist.get_world_size()
        while not is_last and not self._store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return str(self._store.compare_set(key, "", _ALL if is_last else str(step)).decode())
