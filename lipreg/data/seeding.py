"""One independent random stream for each use, so that none depends on another or on a global generator."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What the random numbers are for."""

    SPLIT = 0
    SUBSAMPLE = 1
    NOISE = 2
    ORDER = 3
    AUGMENTATION = 4

    def generator(self, seed: int, epoch: int = 0) -> np.random.Generator:
        """Return a generator that depends on nothing but the stream, the seed and the epoch."""
        return np.random.default_rng([self.value, epoch, seed])
