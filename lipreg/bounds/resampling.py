"""Image resizing as an explicit linear map, found by running the operation on probe images.

At a fractional scale factor, which pixels torch reads depends on the precision and the memory layout, and its backward
can read other pixels than its forward. So neither a formula nor autograd gives the true map.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lipreg.norms import at_least_single

NEAREST = [f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)]
SEPARABLE = ["upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"]


@dataclass(frozen=True)
class Copy:
    """Nearest-neighbour resizing. `pixels` holds, for each output, the flat index of the input that it copies."""

    pixels: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x.flatten(2)[:, :, self.pixels]


@dataclass(frozen=True)
class Blend:
    """One matrix acts on an image's rows, and one on its columns. Both are (inputs, outputs)."""

    rows: Tensor
    columns: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.rows.T.to(x) @ x @ self.columns.to(x)


def copies(node: Any, device: torch.device) -> list[Copy]:
    """The different maps of a `NEAREST` operation over all memory layouts, that of the traced layout first."""
    like = node.args[0].meta["val"]
    traced = torch.empty_strided(like.shape, like.stride(), dtype=at_least_single(like.dtype), device=like.device)[:1]
    channels_last = traced.movedim(1, -1).contiguous().movedim(-1, 1)
    found: list[Tensor] = []
    for probe in map(torch.empty_like, (traced, traced.contiguous(), channels_last)):
        pixels: Any = 0
        for axis, size in enumerate(like.shape[2:], 2):  # one axis at a time, as float32 cannot count all pixels
            probe.movedim(axis, -1).copy_(torch.arange(size))
            pixels = pixels * size + node.target(probe, *node.args[1:], **node.kwargs)[0, 0].long()
        if not any(torch.equal(pixels, other) for other in found):
            found.append(pixels)
    return [Copy(pixels.to(device)) for pixels in found]


def blends(node: Any, device: torch.device) -> list[Blend]:
    """The map of a `SEPARABLE` operation, from resizing an identity matrix along each axis.

    The list is empty if that map does not reproduce the operation on a random image.
    """
    if not str(node.target).endswith(".vec"):  # `interpolate` uses no other overload
        return []
    source, _, align_corners, factors = node.args
    before, after = source.meta["val"].shape[2:], node.meta["val"].shape[2:]

    def matrix(axis: int) -> Tensor:
        identity = torch.eye(before[axis], dtype=torch.float64, device=device)[None, :, :, None]
        width = 1 + (before != after)  # the probe must change size if the image does, or some kernels just copy it
        size, scales = (None, (factors[axis], width)) if factors else ((after[axis], width), None)
        return node.target(identity, size, align_corners, scales)[0, :, :, 0]

    blend = Blend(matrix(0), matrix(1))
    image = torch.rand(1, 1, *before, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device)
    return [blend] if torch.allclose(blend(image), node.target(image, *node.args[1:]), atol=1e-12) else []
