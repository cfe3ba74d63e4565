"""Sound l2 norms of convolutions, against the two published ways of computing them."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.speed.harness import Contenders, Row, faster
from lipreg import layer_norms
from lipreg.layers import find_layers, sized_operators
from lipreg.norms import Convolution

GRAM_STEPS = 7  # the fewest that bring every layer within 1% of the SVD


def response(operator: Convolution, weight: Tensor) -> tuple[Tensor, float]:
    """The matrices that lipreg bounds, for a square, undilated layer: the same folding and grid, but in float32."""
    (axis, _), stride = operator.axes, min(operator.stride[0], operator.kernel_size[0])
    kernel = nn.functional.pixel_unshuffle(nn.functional.pad(weight, [0, -axis.taps % stride] * 2), stride)
    degree, points = kernel.shape[-1] - 1, axis.circular_embeddings()[0].outputs
    grid = min(points or math.inf, max(1, 16 * degree))
    factor = 1 if grid == points else math.cos(math.pi * degree / (2 * grid)) ** -2
    return torch.fft.rfft2(kernel, (grid, grid)).flatten(2).permute(2, 0, 1), factor


def by_svd(matrices: Tensor) -> float:
    return torch.linalg.svdvals(matrices).max().item()


def by_gram_iteration(matrices: Tensor) -> float:
    """Delattre et al., 2023: square the Gram matrix again and again, and take a root of its Frobenius norm."""
    matrices = (matrices if matrices.shape[1] >= matrices.shape[2] else matrices.mH).contiguous()
    logarithm = matrices.new_zeros(len(matrices), dtype=torch.float32)
    for _ in range(GRAM_STEPS):
        size = torch.linalg.vector_norm(torch.view_as_real(matrices.resolve_conj()), dim=(1, 2, 3))
        matrices = matrices / size[:, None, None]
        matrices, logarithm = matrices.mH @ matrices, 2 * (logarithm + size.log())
    return ((logarithm + torch.linalg.matrix_norm(matrices).log()) / 2**GRAM_STEPS).max().exp().item()


def contenders() -> Contenders:
    import torchvision

    torch.manual_seed(0)
    model, x = torchvision.models.resnet18(), torch.zeros(1, 3, 224, 224)
    layers = find_layers(model, "Conv2d")
    ours: dict[str, float] = {}

    def baseline(largest: Callable[[Tensor], float]) -> None:
        for layer, operator in zip(layers, sized_operators(model, layers, x), strict=True):
            assert isinstance(operator, Convolution)
            matrices, factor = response(operator, layer.weight)
            value = factor * largest(matrices)
            assert math.isclose(value, ours[layer.name], rel_tol=0.01), "the contenders are not equally tight"

    return {
        "lipreg": lambda: ours.update(layer_norms(model, 2, x)),
        "FFT with SVD": lambda: baseline(by_svd),
        "Gram iteration": lambda: baseline(by_gram_iteration),
    }


def rows() -> Iterator[Row]:
    targets = (faster("FFT with SVD", 5), faster("Gram iteration", 2))
    yield Row("sound l2 norms, layer_norms", "ResNet-18 at 224x224", contenders, targets, rounds=3, warm_up=False)
