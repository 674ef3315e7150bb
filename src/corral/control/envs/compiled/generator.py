"""The `rng` of a compiled env. It draws the same numbers in Python and in compiled code."""

import math
from typing import NoReturn

import numpy as np
from numpy import ndarray

# SplitMix64 (Steele, Lea and Flood, 2014): a counter, and rounds of (shift, multiplier) that mix it.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_WORD = 2**64 - 1


def first_counter(seeded: np.random.Generator) -> int:
    return int(seeded.integers(2**64, dtype=np.uint64))


class Generator:
    """Has the names and arguments of NumPy's, and gives one number a call. Its state is one integer."""

    def __init__(self, counter: ndarray) -> None:
        """`counter` holds one uint64."""
        self.counter = counter

    def __getattr__(self, name: str) -> NoReturn:
        methods = "random, uniform, integers, normal, exponential and poisson"
        raise AttributeError(f"rng has no {name}. It has {methods}, which each give one number.")

    def random(self) -> float:
        """The only method that compiled code has its own version of."""
        self.counter[0] = bits = (int(self.counter[0]) + INCREMENT) & _WORD
        for shift, multiplier in ROUNDS:
            bits = ((bits ^ (bits >> shift)) * multiplier) & _WORD
        return (bits >> 11) * 2.0**-53

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return float(low) + (float(high) - float(low)) * self.random()

    def integers(self, low: int, high: int | None = None) -> int:
        if high is None:
            first, count = 0, int(low)
        else:
            first, count = int(low), int(high) - int(low)
        if count < 1:
            raise ValueError("rng.integers needs low < high")
        return first + int(count * self.random())

    def normal(self, loc: float = 0.0, scale: float = 1.0) -> float:
        if scale < 0:
            raise ValueError("rng.normal needs a scale of at least 0")
        radius = math.sqrt(-2 * math.log(1 - self.random()))
        return float(loc) + float(scale) * radius * math.cos(2 * math.pi * self.random())

    def exponential(self, scale: float = 1.0) -> float:
        if scale < 0:
            raise ValueError("rng.exponential needs a scale of at least 0")
        return -float(scale) * math.log(1 - self.random())

    def poisson(self, lam: float = 1.0) -> int:
        mean = float(lam)
        if not 0 <= mean < 1e15:
            raise ValueError("rng.poisson needs a lam from 0 to 1e15")
        if mean < 10:  # Knuth's product of uniform draws.
            count, product, least = 0, self.random(), math.exp(-mean)
            while product > least:
                count, product = count + 1, product * self.random()
            return count
        # Transformed rejection (Hörmann, 1993), whose cost does not grow with the mean.
        b = 0.931 + 2.53 * math.sqrt(mean)
        a = -0.059 + 0.02483 * b
        while True:
            u, v = self.random() - 0.5, 1 - self.random()
            edge = max(0.5 - abs(u), 1e-9)
            count = math.floor((2 * a / edge + b) * u + mean + 0.43)
            if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
                return count
            if count >= 0 and (edge >= 0.013 or v <= edge):
                height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
                if math.log(height) <= count * math.log(mean) - mean - math.lgamma(count + 1.0):
                    return count
