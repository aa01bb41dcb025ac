"""A Sharer whose failures refuse a step, and do not end the backward pass."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradwire import Bucket, Error, ErrorCode, Regrouped, TensorSpec
from gradwire.torch._process_group import GroupTransport
from gradwire.torch._replicas import GroupSharer
from gradwire.torch._torchft.link import Link, is_lost_peer


class QuorumSharer(GroupSharer):
    """From a failure to the next `join`, steps do nothing. It begins alone, where it refuses them."""

    def __init__(self, transport: GroupTransport, tensors: Sequence[TensorSpec], **options: Any) -> None:
        super().__init__(transport, tensors, **options)
        self._failure: Exception | None = None
        self._link: Link | None = None
        self._suspect: Error | None = None  # A wrong message. It is a mistake unless a replica was aborted.
        self._buckets: dict[tuple[str, ...], Bucket] = {}
        self._has_new_result = False  # A step has ended, and has not been committed or refused.
        # Factors are for the last pass. If that took no step, they must not reach the step before it.
        self._takes_factors = True

    @property
    def _is_resting(self) -> bool:
        """The hooks ask at attach, and prepare to follow results only if the answer is no."""
        return self._link is not None and super()._is_resting

    @property
    def failure(self) -> Exception | None:
        return self._failure

    @failure.setter
    def failure(self, error: Exception | None) -> None:
        """The last one's frames would keep its group's sockets until a full garbage collection."""
        old: BaseException | None = None if self._failure is error else self._failure
        while old is not None and old.__traceback__ is not None:
            old.__traceback__, old = None, old.__cause__ or old.__context__
        self._failure = error

    @property
    def is_in_step(self) -> bool:
        return bool(self._life.started)

    def join(self, link: Link, *, afresh: bool, stream: int) -> Regrouped:
        """Collective over `link`."""
        self._buckets.clear()
        found = self.regroup(link.transport, afresh=afresh, stream=stream)
        self.failure, self._suspect, self._link, self._has_new_result = None, None, link, False
        return found

    def bucket(self, names: Iterable[str]) -> Bucket:
        """Local. A newcomer's hook asks when the others do not, so each group makes them at first use."""
        return Bucket(names)

    def start(self, bucket: Bucket, gradients: Iterable[object], *, stream: int | None = None) -> None:
        if self.failure is not None:
            self._takes_factors = False
            return
        if self._link is None:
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
        if self.failure is None and self.is_in_step:
            with self._surviving(stream):
                super().wait(stream=stream)
                self._has_new_result = self._takes_factors = True

    def applied(self, factors: object, *, stream: int | None = None) -> None:
        if self._takes_factors:
            super().applied(factors, stream=stream)

    def confirm(self, stream: int) -> None:
        """Collective, before the vote. It finds what went wrong in steps that were only queued."""
        if self.failure is None:
            with self._surviving(stream):
                self.synchronize(stream=stream)
        suspect, self._suspect = self._suspect, None
        if suspect is None and (self.failure is not None or not self._has_new_result):
            return
        assert self._link is not None
        with self._surviving(stream):
            self._link.confirm()
        if suspect is not None and self.failure is suspect:
            raise suspect

    def conclude(self, *, committed: bool, stream: int) -> None:
        """After the vote. A refused step is undone, until `join` finds that others have kept it."""
        if self._has_new_result and not committed:
            super().applied(0.0, stream=stream)
            self._takes_factors = False
        self._has_new_result = False

    @contextlib.contextmanager
    def _surviving(self, stream: int | None) -> Iterator[None]:
        """Notes the loss of a replica, and raises other errors."""
        try:
            yield
        except Error as error:
            is_wrong_message = error.code in (ErrorCode.MISMATCH, ErrorCode.BAD_MESSAGE)
            if is_wrong_message and self._link is not None and self._link.may_pass_garbage:
                self._suspect = error
            elif not is_lost_peer(error):
                raise
            self.failure, self._takes_factors = error, False
            with contextlib.suppress(Error):  # This ends the step, if the error has not.
                super().wait(stream=stream)
