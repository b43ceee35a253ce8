"""A connector brings KV into the cache from elsewhere, or takes it there. The engine has a list of them.

P/D (`transfers.py`) moves the one prompt that a ticket names. Offload (`offload/`) matches, loads and saves
blocks by their hashes. While either fills a sequence's blocks, the sequence is WAITING_FOR_REMOTE_KVS.
"""

from abc import ABC, abstractmethod

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.sequence import Sequence, SequenceGroup
from atomlike.protocol.worker_control import WorkerState


class Connector(ABC):
    """No method blocks, and each is safe with plans in flight."""

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that is readable while `take_events` has work."""

    @abstractmethod
    def take_events(self) -> int:
        """Act on what has happened elsewhere. Returns the number of loads that have landed."""

    @property
    @abstractmethod
    def is_awaited(self) -> bool:
        """Whether a sequence may be waiting for this connector's next event."""

    @property
    def is_busy(self) -> bool:
        """Whether the workers must wait for more events before they sleep or change their weights."""
        return False

    @abstractmethod
    def set_weights(self, state: WorkerState) -> None:
        """The workers may have other weights now."""

    @abstractmethod
    def on_request(self, seq_group: SequenceGroup) -> None:
        """A request is about to be queued."""

    @abstractmethod
    def on_request_ended(self, seq_group: SequenceGroup) -> None: ...

    def on_computed(self, sequence: Sequence) -> None:
        """A sequence has more of its prompt in the cache. This may also be called for later tokens."""

    def on_finishing(self, choice: Sequence) -> None:
        """A choice is about to give up its blocks, if it has any."""

    def on_corrupt(self, sequence: Sequence) -> None:
        """The KV of a sequence may hold a NaN, so no other request may get it."""

    def on_step(self, batch: ScheduledBatch, seconds: float) -> None:
        """Each of the batch's steps took that long."""
