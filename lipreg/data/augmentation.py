"""Random crops and flips of a whole batch of images at once."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PADDING = 4


def draw_moves(count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw ``(top, left, flip)`` for each of ``count`` images."""
    return generator.integers(0, (2 * PADDING + 1, 2 * PADDING + 1, 2), (count, 3), dtype=np.uint8)


def crop_and_flip(images: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Pad ``(m, channels, height, width)`` images with zeros, mirror some, and crop each back to its size."""
    count, channels, height, width = images.shape
    top, left, flip = moves.T
    padded = np.zeros((count, channels, height + 2 * PADDING, width + 2 * PADDING), images.dtype)
    inside = padded[..., PADDING:-PADDING, PADDING:-PADDING]
    inside[...] = images
    inside[flip == 1] = images[flip == 1, ..., ::-1]
    return sliding_window_view(padded, (height, width), axis=(2, 3))[np.arange(count), :, top, left]  # type: ignore[call-overload]
