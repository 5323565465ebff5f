def pack() -> list[tuple[float, float, float]]:
    """Equal circles on a grid of six by six, with the last places left empty."""
    return [((index % 6 + 0.5) / 6, (index // 6 + 0.5) / 6, 0.083) for index in range(26)]
