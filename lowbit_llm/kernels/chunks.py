"""How many tokens go through the weights at once."""

# Enough to pay for unpacking the weights, few enough to stay in cache.
CHUNK_TOKENS = 256
# Each expert gets only a few of a chunk's tokens.
MOE_CHUNK_TOKENS = 512


def chunk_bounds(tokens: int, most: int = CHUNK_TOKENS) -> list[tuple[int, int]]:
    """Nearly equal chunks, since a short last one would read all weights for little."""
    count = -(-tokens // most)
    return [(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]
