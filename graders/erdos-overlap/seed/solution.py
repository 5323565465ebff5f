def heights() -> list[float]:
    """The constant one half, which overlaps most when it is not shifted at all."""
    return [0.5] * 64
