"""Whole graphs: never below the truth, and never above the product of layer norms."""

import math

import pytest
import torch
from bounds.references import (
    ORDERS,
    Lambda,
    ascend,
    digits,
    jacobian_norm,
    mlp,
    trained,
    uppers,
    with_random_statistics,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision import models

from lipreg.bounds import lipschitz_bound
from lipreg.bounds.ellipsoid import Ellipsoid
from lipreg.layers import layer_norms
from lipreg.models.activations import GroupSort

MODES = ["zeros", "reflect", "replicate", "circular"]
# Each keeps the shape (1, 4, 4, 4), so that any two results can be combined.
UNARY = [
    *(lambda mode=mode: nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode, groups=2) for mode in MODES),
    lambda: nn.Sequential(nn.Conv2d(4, 2, 2, 2), nn.BatchNorm2d(2), nn.ConvTranspose2d(2, 4, 2, 2)),
    lambda: nn.Linear(4, 4),
    lambda: nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4), nn.LeakyReLU(-0.5)),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.ELU(2, inplace=True),
    nn.SiLU,
    nn.Tanh,
    GroupSort,
    lambda: nn.Softmax(1),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    lambda: nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.Upsample(size=4, mode="bilinear")),
    lambda: Lambda(lambda x: x.transpose(1, 3)),
    lambda: Lambda(lambda x: -1.5 * x),
    lambda: Lambda(lambda x: x * torch.linspace(-2, 1, 64).view(4, 4, 4)),
    lambda: Lambda(lambda x: F.pad(x[..., 2:], (1, 1, 0, 0), mode="replicate")),
]
BINARY = [
    torch.add,
    torch.maximum,
    torch.minimum,
    lambda a, b: torch.sub(a, b, alpha=2),
    lambda a, b: a + b.mean(1, keepdim=True),
    lambda a, b: torch.cat([a[:, 1:], b[:, 1:2]], 1),
]


class RandomGraph(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.plan, self.parts = plan, nn.ModuleList(make() for make, _, _ in plan)

    def forward(self, x):
        results = [x]
        for part, (_, combine, other) in zip(self.parts, self.plan, strict=True):
            y = part(results[-1].clone())
            results.append(combine(y, results[other % len(results)]) if combine else y)
        return results[-1]


nodes = st.tuples(st.sampled_from(UNARY), st.none() | st.sampled_from(BINARY), st.integers(0, 7))


@settings(max_examples=25)
@given(st.lists(nodes, min_size=2, max_size=7), st.integers(0, 1000))
def test_random_graphs_stay_below_their_bound(plan, seed):
    torch.manual_seed(seed)
    model, x = with_random_statistics(RandomGraph(plan)), torch.randn(1, 4, 4, 4)
    for p, upper in zip(ORDERS, uppers(model, x), strict=True):
        assert max(jacobian_norm(model, x, p), ascend(model, x, p, steps=4)) <= upper < math.inf


@given(st.floats(-2, 2), st.floats(0, 3), st.integers(0, 1000))
def test_ellipsoid_holds_the_image_under_every_pattern_of_slopes(low, width, seed):
    torch.manual_seed(seed)
    first, second, last = (torch.randn(*shape, dtype=torch.float64) for shape in [(3, 5), (3, 3), (2, 3)])
    ellipsoid, high = Ellipsoid(1.0), low + width
    for weight in (first, second):
        ellipsoid = ellipsoid.after_dense(weight, torch.linalg.matrix_norm(weight, 2).item()).after_activation(
            low, high
        )
    slopes = torch.cartesian_prod(*[torch.tensor([low, high], dtype=torch.float64)] * 6)[:, :, None]
    jacobians = last @ (slopes[:, 3:] * second) @ (slopes[:, :3] * first)
    assert (jacobians.norm(dim=2) <= ellipsoid.image(last).norm(dim=1) * (1 + 1e-9) + 1e-12).all()


def test_relu_chain_follows_the_published_recursion():
    model = mlp(7, 9, 5, 8, 3).double()
    *hidden, last = (layer.weight.detach() for layer in model[1::2])
    inverse = torch.eye(7, dtype=torch.float64)
    for weight in hidden:
        gram = weight @ inverse @ weight.T
        multiplier = 2 / torch.linalg.matrix_norm(gram, 2)
        inverse = (multiplier * torch.eye(len(gram)) - multiplier**2 / 4 * gram).inverse()
    expected = torch.linalg.matrix_norm(last @ inverse @ last.T, 2).sqrt().item()
    assert uppers(model, torch.zeros(1, 7, dtype=torch.float64))[1] == pytest.approx(expected)


def test_trained_mlp_is_tighter_than_the_product_of_layer_norms():
    x, y = digits()
    model = trained(mlp(64, 128, 128, 128, 128, 10), x, y, steps=300)
    for p, upper, gain in zip(ORDERS, uppers(model, x[:1]), [2, 1.3, 2], strict=True):
        assert gain * upper <= math.prod(layer_norms(model, p).values())


@pytest.mark.parametrize("mode", MODES)
def test_convolutional_chain_is_never_above_the_product_of_layer_norms(mode):
    blocks = [(nn.Conv2d(8, 8, 3, padding=1, padding_mode=mode), nn.BatchNorm2d(8), GroupSort()) for _ in range(2)]
    model, x = with_random_statistics(nn.Sequential(*blocks[0], *blocks[1])), torch.randn(2, 8, 12, 12)
    for p, upper in zip(ORDERS, uppers(model, x), strict=True):
        assert upper <= math.prod(layer_norms(model, p, x).values())


def test_residual_connection_adds_one():
    branch = nn.Conv1d(3, 3, 3, padding=1)
    x = torch.randn(1, 3, 9)
    expected = [1 + upper for upper in uppers(branch, x)]
    assert uppers(Lambda(lambda x, f: x + f(x).relu(), branch), x) == pytest.approx(expected)


def test_overflow_gives_infinity_and_a_zero_weight_gives_zero():
    x = torch.zeros(1, 2, dtype=torch.float64)
    huge = Lambda(lambda x: F.pad((x * 1e200).relu() * 1e200 + x, (1, 1)).relu() * torch.arange(4))
    assert uppers(huge, x) == [math.inf] * 3
    model = mlp(2, 3, 3, 2).double()
    nn.init.zeros_(model[3].weight)
    assert uppers(model, x) == [0, 0, 0]


def narrow_resnet():
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    return nn.Sequential(*list(model.children())[:6], model.avgpool)


@pytest.mark.parametrize(
    "build",
    [
        narrow_resnet,
        lambda: nn.Sequential(models.vgg.make_layers([8, "M", 8, 8, "M"], batch_norm=True), nn.AdaptiveAvgPool2d(7)),
        lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
        lambda: models.MobileNetV2(5, inverted_residual_setting=[[1, 8, 1, 1], [2, 8, 2, 2]]),
    ],
    ids=["resnet", "vgg", "densenet", "mobilenet"],
)
def test_small_torchvision_models_have_a_finite_sound_bound(build):
    model, x = with_random_statistics(build()), torch.randn(1, 3, 24, 24)
    for p, upper in zip(ORDERS, uppers(model, x), strict=True):
        assert 0 < ascend(model, x, p, steps=3) <= upper < math.inf


def test_vision_transformer_has_no_bound_and_says_why():
    model = models.VisionTransformer(8, 4, num_layers=1, num_heads=2, hidden_dim=8, mlp_dim=8, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    result = lipschitz_bound(model, torch.randn(2, 3, 8, 8), 2)
    assert 0 < result.lower < result.upper == math.inf
    assert result.unsupported == ["layer_norm", "scaled_dot_product_attention"]
    assert ("encoder.ln", "layer_norm", math.inf) in result.layers
    assert "No bound for: layer_norm" in str(result)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack([x.amax(1), (x + torch.tensor([10.0, 0.0])).amin(1)]),
        lambda x: torch.stack([torch.maximum(*(pair := x.unbind(1))), torch.minimum(pair[0] + 10, pair[1])]),
    ],
)
def test_the_ends_of_a_tensor_and_of_its_shifted_copy_can_be_one_entry(function):
    model, x = Lambda(function), torch.tensor([[0.0, 1.0]])
    for p, upper in zip(ORDERS, uppers(model, x), strict=True):
        assert upper >= jacobian_norm(model, x, p)
