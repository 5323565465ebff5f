"""Half-open ranges of whole numbers, as (start, end)."""

Span = tuple[int, int]


def merge(spans: list[Span]) -> list[Span]:
    """The fewest spans that cover the same numbers, in order."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        elif start < end:
            merged.append((start, end))
    return merged


def covered(spans: list[Span]) -> int:
    return sum(end - start for start, end in merge(spans))
