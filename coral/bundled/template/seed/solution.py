COEFFICIENTS = [0.0, 0.0, 0.0]


def predict(x: float) -> float:
    return sum(coefficient * x**power for power, coefficient in enumerate(COEFFICIENTS))
