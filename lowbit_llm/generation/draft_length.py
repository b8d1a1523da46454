"""How many tokens to guess: as many as pay, by what this text and this machine have shown."""

from collections import defaultdict, deque
from statistics import median

from .drafters import LONGEST_MATCH

_SAMPLES = 9
_ASSUMED_PRICE = 0.13
# An assumed chance weighs as much as this many guesses.
_PRIOR_GUESSES = 3
# Per step, so that a drafter that once did badly is tried again.
_FADING = 0.99


def _assumed_price(streams: int) -> float:
    """A further stream adds to a step what a drafted token does."""
    return _ASSUMED_PRICE * streams / (1 + _ASSUMED_PRICE * (streams - 1))


class DraftPrice:
    """The time of one more drafted token in every stream, in units of a step without drafts."""

    def __init__(self) -> None:
        # By the number of streams in a step.
        self._plain: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._prices: dict[int, deque[float]] = {}

    def _samples(self, streams: int) -> deque[float]:
        if streams not in self._prices:
            self._prices[streams] = deque([_assumed_price(streams)] * 2, _SAMPLES)
        return self._prices[streams]

    def of(self, streams: int) -> float:
        """Infinite until a step without drafts has been timed."""
        return max(median(self._samples(streams)), 0.02) if self._plain[streams] else float("inf")

    def record(self, streams: int, drafted: int, seconds: float) -> None:
        samples = self._samples(streams)
        if drafted:
            samples.append((seconds / median(self._plain[streams]) - 1) * streams / drafted)
        else:
            self._plain[streams].append(seconds)
            # Or a few slow steps would end drafting, and with it measuring, for good.
            if samples[-1] > _assumed_price(streams):
                self._prices[streams] = deque((each * _FADING for each in samples), _SAMPLES)


class Acceptance:
    """The chance that a guess is right, by its evidence. A right guess adds one to the next's."""

    def __init__(self) -> None:
        self._tried = [0.0] * (LONGEST_MATCH.bit_length() + 1)
        self._right = list(self._tried)

    @staticmethod
    def _grade(evidence: int) -> int:
        return min(evidence, LONGEST_MATCH).bit_length()

    def chance(self, evidence: int) -> float:
        grade = self._grade(evidence)
        assumed = evidence / (evidence + 5)
        return (self._right[grade] + _PRIOR_GUESSES * assumed) / (
            self._tried[grade] + _PRIOR_GUESSES
        )

    def best_length(self, evidence: int, price: float, longest: int) -> int:
        """The length with the most expected tokens per time."""
        reached, expected, rate = 1.0, 1.0, 1.0
        for length in range(longest):
            reached *= self.chance(evidence + length)
            expected += reached
            if expected / (1 + price * (length + 1)) <= rate:
                return length
            rate = expected / (1 + price * (length + 1))
        return longest

    def record(self, evidence: int, drafted: int, accepted: int) -> None:
        self._tried = [count * _FADING for count in self._tried]
        self._right = [count * _FADING for count in self._right]
        # Guesses after the first wrong one were never put to the test.
        for index in range(min(drafted, accepted + 1)):
            grade = self._grade(evidence + index)
            self._tried[grade] += 1
            self._right[grade] += index < accepted
