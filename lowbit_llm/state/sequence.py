"""The interface by which chats, drafts and the scheduler treat any model's memory of a text."""

from abc import ABC, abstractmethod


class SequenceState(ABC):
    """`copy.deepcopy` forks it. Both copies then go their own ways."""

    def __init__(self) -> None:
        # Those that the decoding loop has fed. A plain forward call adds to the length only.
        self.tokens: list[int] = []
        # Whether its keys were turned by the rotary tables for texts past the original length.
        self.is_past_rope_boundary = False

    @property
    @abstractmethod
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a running state, which cannot simply be cut short."""

    @abstractmethod
    def reachable(self, length: int) -> int:
        """The length that `rewind` would reach."""

    @abstractmethod
    def rewind(self, length: int) -> int:
        """Goes back to at most `length` tokens, and says to how many. The rest is fed again."""

    @abstractmethod
    def nbytes(self, length: int) -> int:
        """The memory that it needs to grow to `length` tokens, without snapshots."""

    def snapshot_bytes(self) -> int:
        return 0

    def drop_snapshots(self) -> None:  # noqa: B027
        """Frees their memory. A rewind may then go further back."""
