"""Each rule against explicit Jacobians."""

import math

import pytest
import torch
from bounds.references import ORDERS, Lambda, jacobian, network_of, uppers, with_random_statistics
from torch import nn
from torch.nn import functional as F

from lipreg.bounds import lipschitz_bound
from lipreg.models.activations import GroupSort

IMAGE = (1, 4, 5, 6)


def norms(model, x):
    matrix = jacobian(model, x)
    return [torch.linalg.matrix_norm(matrix, p).item() for p in ORDERS]


def as_module(case):
    return with_random_statistics(case if isinstance(case, nn.Module) else Lambda(case))


def constant(*shape):
    return torch.linspace(-2, 3, math.prod(shape), dtype=torch.float64).reshape(shape)


def scale_a_view(x):
    y = x.clone()
    y[:, :2].mul_(3)
    y.transpose(1, 2).mul_(2)
    return y


def change_the_base_of_a_view(x):
    y = x.clone()
    view = y[:, 1]
    y *= 5
    return view


def fill_a_blank(x):
    y = torch.empty_like(x)
    y[:, :2], y[:, 2:] = 2 * x[:, 2:], 7.0
    return y


def without_gradient(x):
    with torch.no_grad():
        y = 3 * x
    return x + y.detach()


def max_min(x):
    a, b = x.chunk(2, dim=1)
    return torch.cat([torch.max(a, b), torch.min(b, a)], dim=1)


EXACT = {
    "dense": nn.Linear(6, 3),
    "matmul": lambda x: x @ constant(6, 2),
    "addmm": lambda x: torch.addmm(constant(2), x.view(-1, 6), constant(6, 2), alpha=-3, beta=7),
    "convolution": nn.Conv2d(4, 6, 3, padding=1, groups=2),
    "same": nn.Conv2d(4, 2, (2, 3), padding="same", dilation=(1, 2)),
    "circular": nn.Conv2d(4, 2, 3, padding=2, padding_mode="circular"),
    "transposed": nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    "transposed_batch_norm": nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)),
    "convolution_batch_norm": nn.Sequential(nn.Conv2d(4, 6, 2, groups=2), nn.Dropout2d(), nn.BatchNorm2d(6)),
    "dense_batch_norm": nn.Sequential(nn.Flatten(), nn.Linear(120, 7), nn.BatchNorm1d(7, eps=0.5)),
    "convolution_1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3, stride=2, padding=1)),
    "convolution_3d_unbatched": nn.Conv3d(1, 2, 2),
    "batch_norm": nn.BatchNorm2d(4, affine=False),
    "instance_norm": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "dropout": nn.Sequential(nn.Dropout(0.9), nn.AlphaDropout()),
    "alpha": lambda x: torch.add(x, x, alpha=3),
    "alpha_of_constant": lambda x: torch.sub(constant(6), x, alpha=3),
    "rsub": lambda x: torch.rsub(x, 1, alpha=4),
    "type_as": lambda x: x.type_as(x.sin()) * constant(6).float().type_as(x),
    "divide": lambda x: -x / constant(4, 1, 1),
    "broadcast_add": lambda x: x + constant(3, 1, 1, 1),
    "broadcast_multiply": lambda x: -2 * x[:, :1] * torch.ones(4, 1, 1),
    "concatenate": lambda x: torch.cat([x, 2 * x, torch.full_like(x, -math.inf)], 1),
    "shuffle": lambda x: torch.stack(x.split(2, 1)[::-1], 2).flip(3).roll(1, 4).permute(0, 2, 1, 4, 3).flatten(),
    "index": lambda x: x[:, [0, 0, 0, 1]],
    "mask": lambda x: torch.where(constant(6) > 0, x, 100.0).masked_fill(constant(5, 1) > 2, -1e9),
    "constant_pad": lambda x: F.pad(x, (1, 2, -1, 0), value=-9),
    "reflect_pad": nn.ReflectionPad2d(3),
    "replicate_pad": nn.ReplicationPad2d(2),
    "nearest": nn.Upsample(scale_factor=2.5),
    "pixel_shuffle": nn.PixelShuffle(2),
    "unfold": nn.Unfold(3),
    "average": nn.AvgPool2d(2, divisor_override=-1),
    "spreading_average": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(7)),
    "sum": lambda x: x.sum((1, 3)),
    "weighted_sum": lambda x: (x * constant(4, 5, 6)).sum(1),
    "blank": fill_a_blank,
    "view_of_changed_base": change_the_base_of_a_view,
    "group_sort": GroupSort(),
    "group_sort_of_four": GroupSort(4),
    "max_min": max_min,
    "max_min_along_an_axis": lambda x: torch.stack([(pairs := x.view(2, -1)).min(0)[0], pairs.max(0)[0]]),
    "log_softmax_of_a_number": lambda x: x.flatten()[0] + 0 * x.sum().log_softmax(0),
    "amax": lambda x: x.amax((1, -1)),
    "max": lambda x: x.max(2).values.min(),
    "max_pool": nn.MaxPool2d(2, ceil_mode=True),
}

SOUND = {
    "strided": nn.Conv2d(4, 2, 2, stride=2, dilation=2),
    "reflect": nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
    "replicate": nn.Conv2d(4, 2, 4, padding="same", padding_mode="replicate"),
    "lopsided_pad": nn.Sequential(nn.ReflectionPad2d((4, 0, 1, 3)), nn.Conv2d(4, 2, 2)),
    "two_paddings": nn.Sequential(nn.ReplicationPad2d(2), nn.Conv2d(4, 2, 3, padding=1)),
    "scale_per_pixel": Lambda(lambda x, conv: conv(x) * constant(5, 6), nn.Conv2d(4, 2, 1)),
    "shared_result": Lambda(lambda x, conv: (y := conv(x)) + 0.01 * y, nn.Conv2d(4, 4, 1)),
    "left_product": lambda x: constant(3, 5) @ x,
    "einsum": lambda x: torch.einsum("bchw,cw->bh", x, constant(4, 6)),
    "changed_view": scale_a_view,
    "broadcast_residual": lambda x: x - x.mean((2, 3), keepdim=True),
    "broadcast_clamp": lambda x: torch.maximum(x[:, :1], constant(4, 1, 1) - 9),
    "maximum": lambda x: torch.maximum(x, 2 * x.flip(1)),
    "edge_average": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "ceil_average": nn.AvgPool2d(3, 2, ceil_mode=True),
    "adaptive_average": nn.AdaptiveAvgPool2d((3, 11)),
    "bilinear": nn.Upsample(size=(8, 4), mode="bilinear", align_corners=True),
    "bicubic": nn.Upsample(scale_factor=(1.7, 2), mode="bicubic"),
    "bicubic_to_size": nn.Upsample(size=(9, 4), mode="bicubic", align_corners=True),
    "softmax": nn.Softmax(1),
    "log_softmax": nn.Sequential(Lambda(lambda x: 30 * x), nn.LogSoftmax(3)),
    "logsumexp_and_extrema": lambda x: torch.cat([x.logsumexp(1), x.amin(1), x.amax(1), x.amax(1)]),
    "logsumexp": lambda x: x.logsumexp(1),
}


@pytest.mark.parametrize("name", EXACT)
def test_bound_equals_the_jacobian_norm(name):
    model, x = as_module(EXACT[name]).double(), torch.randn(IMAGE, dtype=torch.float64)
    found, expected = uppers(model, x), norms(model, x)
    assert found == pytest.approx(expected, rel=1e-8)
    assert all(upper >= norm for upper, norm in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", SOUND)
def test_bound_is_above_the_jacobian_norm_and_near_it(name):
    model, x = as_module(SOUND[name]).double(), torch.randn(IMAGE, dtype=torch.float64)
    for upper, norm in zip(uppers(model, x), norms(model, x), strict=True):
        assert norm <= upper <= 3 * norm


def test_operations_without_gradient_still_count():
    result = lipschitz_bound(Lambda(without_gradient), torch.randn(2, 3), 2)
    assert (result.lower, result.upper) == pytest.approx((4, 4))


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(-3), nn.PReLU(init=2.5), nn.RReLU(1, 3), nn.Threshold(1, 1)),
        *(nn.ELU(4), nn.SELU(), nn.SELU(inplace=True), nn.CELU(3), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish()),
        *(nn.Sigmoid(), nn.LogSigmoid(), nn.Tanh(), nn.Softplus(4)),
        *(nn.Hardtanh(), nn.Hardsigmoid(), nn.Hardswish(), torch.abs, torch.sin, torch.erf, torch.atan, torch.asinh),
    ],
    ids=lambda activation: getattr(activation, "__name__", str(activation)),
)
def test_activation_has_the_slopes_that_its_rule_says(activation):
    model, x = as_module(activation).double(), torch.linspace(-12, 12, 240_001, dtype=torch.float64)
    slopes, step = model(x.clone()).diff() / x.diff(), network_of(model, x[:2]).output
    assert step.low - 1e-7 <= slopes.min()
    assert slopes.max() <= step.high + 1e-7
    assert step.norm(2) == pytest.approx(slopes.abs().max().item(), rel=1e-3)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2),
        nn.MaxPool2d((3, 2), (2, 1), padding=1, ceil_mode=True),
        nn.MaxPool2d(2, 1, dilation=2),
        nn.MaxPool3d(2, 1),
        nn.Sequential(nn.Flatten(2), nn.MaxPool1d(5, 2)),
        Lambda(lambda x: F.max_pool2d(x, 3, return_indices=True)[0]),
        nn.AdaptiveMaxPool2d((3, 11)),
        nn.Sequential(nn.Flatten(2), nn.AdaptiveMaxPool1d(7)),
    ],
)
def test_max_pool_bound_is_reached_by_the_most_shared_pixel(pool):
    spikes = torch.eye(math.prod(IMAGE)).view(-1, *IMAGE)
    windows = max(pool(spike).clamp(min=0).sum().item() for spike in spikes)
    assert uppers(pool, spikes[0]) == pytest.approx([windows, math.sqrt(windows), 1])


def convolution_with(kernel, **settings):
    layer = nn.Conv2d(1, 1, kernel.shape, **settings)
    layer.weight.data = kernel[None, None]
    return layer


EDGE, CORNER = torch.tensor([1.0, 0, -1]), F.pad(torch.ones(1, 1), (0, 2, 0, 2))


@pytest.mark.parametrize(
    ("layer", "size", "norm"),
    [
        (convolution_with(EDGE.outer(EDGE), padding=1), 6, 3.247),
        (convolution_with(torch.ones(2, 2), stride=2, dilation=2), 12, 3.732),
        (convolution_with(CORNER, padding=1, padding_mode="reflect"), 6, 2),
        (convolution_with(CORNER, padding=1, padding_mode="replicate"), 6, 2),
        (convolution_with(torch.ones(3, 3), padding=1, padding_mode="reflect"), 6, 9.690),
        (convolution_with(torch.ones(5, 5), padding=2, padding_mode="replicate"), 6, 25.73),
        (convolution_with(torch.ones(3, 3), padding=2, padding_mode="circular"), 6, 12.87),
        (nn.MaxPool2d(3, 2), 7, 2),
        (nn.AdaptiveAvgPool2d(7), 1, 7),
    ],
)
def test_known_l2_norms_that_simpler_formulas_miss(layer, size, norm):
    assert uppers(layer, torch.randn(1, 1, size, size))[1] == pytest.approx(norm, rel=1e-3)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (nn.LayerNorm(6), "layer_norm"),
        (nn.GroupNorm(2, 4), "group_norm"),
        (nn.InstanceNorm2d(4), "instance_norm"),
        (nn.BatchNorm2d(4, track_running_stats=False), "batch_norm"),
        (nn.Sequential(nn.Flatten(0, 1), nn.LSTM(6, 2)), "lstm"),
        (nn.Threshold(0, 1), "threshold"),
        (torch.sign, "sign"),
        (nn.Softplus(threshold=1), "softplus"),
        (nn.CELU(-1), "celu"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "scaled_dot_product_attention"),
        (lambda x: x * x.flip(1).sigmoid(), "mul"),
        (lambda x: x @ x.mT, "matmul"),
        (lambda x: torch.einsum("bchw,bchw->b", x, x), "einsum"),
        (lambda x: torch.ones(6) / x, "div"),
        (lambda x: x / 0, "div"),
        (lambda x: x.div(2, rounding_mode="floor"), "div"),
        (lambda x: x.long().float(), "to_copy"),
        (lambda x: x.sort().indices.float(), "sort"),
        (lambda x: x[x > 0].sum(), "gt"),
        (lambda x: x * x.max().item(), "item"),
        (lambda x: x.clamp(min=x.mean()), "clamp"),
        (lambda x: F.linear(x, torch.ones(6, 6), x[0, 0, 0]), "linear"),
        (lambda x: torch.addmm(y := x[0, 0], y, torch.eye(6)), "addmm"),
        (lambda x: F.conv2d(x, x), "conv2d"),
        (lambda x: F.dropout(x, training=True), "dropout"),
        (lambda x: torch.cond(x.sum() > 0, lambda x: 2 * x, lambda x: 3 * x, (x,)), "cond"),
        (lambda x: torch.special.zeta(x.abs() + 2, 1.0), "special_zeta"),
        (lambda x: x + torch.randn_like(x), "randn_like"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_an_operation_without_a_bound_is_named(case, name):
    result = lipschitz_bound(as_module(case), torch.randn(IMAGE), 2)
    assert result.upper == math.inf
    assert math.isfinite(result.lower)
    assert name in result.unsupported
