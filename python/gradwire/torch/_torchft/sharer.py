"""A Sharer whose failures refuse a step, and do not end the backward pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradwire import Bucket, Error, Regrouped, TensorSpec, Transport
from gradwire.torch._process_group import GroupTransport
from gradwire.torch._replicas import GroupSharer


class QuorumSharer(GroupSharer):
    """From a failure to the next `regroup`, steps do nothing. It begins alone, where it refuses them."""

    def __init__(
        self,
        transport: GroupTransport,
        tensors: Sequence[TensorSpec],
        *,
        is_loss: Callable[[Error], bool],
        **options: Any,
    ) -> None:
        """`is_loss` tells whether an error comes from the loss of a replica. Others are raised."""
        super().__init__(transport, tensors, **options)
        self.failure: Exception | None = None
        self._is_loss = is_loss
        self._has_joined = False
        self._buckets: dict[tuple[str, ...], Bucket] = {}
        self._has_new_result = False  # A step has ended, and has not been committed or refused.
        # Factors are for the last pass. If that took no step, they must not reach the step before it.
        self._takes_factors = True

    @property
    def _is_resting(self) -> bool:
        """The hooks ask at attach, and prepare to follow results only if the answer is no."""
        return self._has_joined and super()._is_resting

    def regroup(self, transport: Transport, *, afresh: bool = False, stream: int | None = None) -> Regrouped:
        self._buckets.clear()
        found = super().regroup(transport, afresh=afresh, stream=stream)
        self.failure, self._has_joined, self._has_new_result = None, True, False
        return found

    def bucket(self, names: Iterable[str]) -> Bucket:
        """Local. A newcomer's hook asks when the others do not, so each group makes them at first use."""
        return Bucket(names)

    def start(self, bucket: Bucket, gradients: Iterable[object], *, stream: int | None = None) -> None:
        if self.failure is not None:
            self._takes_factors = False
            return
        if not self._has_joined:
            raise RuntimeError("there is no quorum yet; call the Manager's start_quorum before each step")
        with self._surviving(stream):
            if bucket.names not in self._buckets:
                if len(self._buckets) >= len(self.tensors):  # The hook keeps changing its buckets.
                    self._buckets.clear()
                self._buckets[bucket.names] = super().bucket(bucket.names)
            super().start(self._buckets[bucket.names], gradients, stream=stream)

    def collect(self, *, stream: int | None = None) -> None:
        if self.failure is None:
            with self._surviving(stream):
                super().collect(stream=stream)

    def wait(self, *, stream: int | None = None) -> None:
        if self.failure is None and self._life.started:
            with self._surviving(stream):
                super().wait(stream=stream)
                self._has_new_result = self._takes_factors = True

    def applied(self, factors: object, *, stream: int | None = None) -> None:
        if self._takes_factors:
            super().applied(factors, stream=stream)

    def confirm(self, stream: int) -> None:
        """Before the vote. It finds what went wrong in steps that were only queued."""
        if self.failure is None:
            with self._surviving(stream):
                self.synchronize(stream=stream)

    def conclude(self, *, committed: bool, stream: int) -> None:
        """After the vote. A refused step is undone, until `regroup` finds that others have kept it."""
        if self._has_new_result and not committed:
            super().applied(0.0, stream=stream)
            self._takes_factors = False
        self._has_new_result = False

    @contextlib.contextmanager
    def _surviving(self, stream: int | None) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not self._is_loss(error):
                raise
            self.failure, self._takes_factors = error, False
            with contextlib.suppress(Error):  # This ends the step, if the error has not.
                super().wait(stream=stream)
