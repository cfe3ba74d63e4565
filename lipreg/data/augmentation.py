"""Random crops and flips of a whole batch of images at once."""

import numpy as np

PADDING = 4
SHIFTS = 2 * PADDING + 1


def draw_moves(count: int, generator: np.random.Generator, crops: bool = True) -> np.ndarray:
    """Draw ``(top, left, flip)`` for each of ``count`` images. Without ``crops``, each stays in its place."""
    moves = generator.integers(0, (SHIFTS, SHIFTS, 2), (count, 3), dtype=np.uint8)
    if not crops:
        moves[:, :2] = PADDING
    return moves


def crop_and_flip(images: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Mirror some of the contiguous ``(m, channels, height, width)`` images, pad with zeros, and crop to the old size.

    Each line of pixels is copied as one opaque item, which is twice as fast as pixel by pixel.
    """
    count, channels, height, width = images.shape
    top, left, flip = moves.T
    line = np.dtype((np.void, width * images.itemsize))
    padded = np.zeros((count, channels, height + 2 * PADDING, width + 2 * PADDING), images.dtype)
    # crops[image, top, left] is the crop at that offset, as (channels, height) lines; nothing is copied to make it.
    per_image, per_channel, per_line, per_pixel = padded.strides
    strides = per_image, per_line, per_pixel, per_channel, per_line
    crops: np.ndarray = np.ndarray((count, SHIFTS, SHIFTS, channels, height), line, padded, strides=strides)

    flipped = flip.nonzero()[0]
    crops[:, PADDING, PADDING] = images.view(line)[..., 0]
    crops[flipped, PADDING, PADDING] = images[flipped][..., ::-1].copy().view(line)[..., 0]
    return crops[np.arange(count), top, left].view(images.dtype).reshape(images.shape)
