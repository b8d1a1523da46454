"""What `verify` finds. Every field is plain data, and is written to JSON as it is."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    # Where it first went wrong.
    layer: str | None = None
    position: int | None = None


@dataclass(frozen=True)
class Parting:
    """The first token at which our greedy text is not the reference's."""

    position: int
    ours: list[tuple[str, float]]  # the top five tokens, with their logits
    reference: list[tuple[str, float]]
    near_tie: bool


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # one standard error


@dataclass(frozen=True)
class Cost:
    """One low-bit model against the original."""

    name: str
    nbytes: int
    kl: Estimate
    kl_99th_percentile: float
    top1_agreement: Estimate
    perplexity: Estimate
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    # Each layer's own error, relative to its output.
    layer_errors: dict[str, float] = field(default_factory=dict)
