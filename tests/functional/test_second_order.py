"""The faster second derivatives against autograd's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._decomp import decomposition_table
from torch.utils.checkpoint import checkpoint

from lipreg.functional import jacobian_penalty
from lipreg.functional.jacobian import _directions


def assert_like_autograd(model, x, forward=None, **tolerances):
    """With one output the random direction is a sign per sample, which the reference can repeat."""
    x.requires_grad_()
    outputs = (forward or model)(x).tanh().flatten(1).sum(1, keepdim=True)
    (signs,) = _directions(outputs, 1, torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(outputs, x, signs, create_graph=True)
    expected = gradient.square().sum() / len(x)
    value = jacobian_penalty(outputs, x, generator=torch.Generator().manual_seed(0))
    variables = [x, *(p for p in model.parameters() if p.requires_grad)]
    results = [
        (v, torch.autograd.grad(v, variables, retain_graph=True, materialize_grads=True)) for v in (value, expected)
    ]
    torch.testing.assert_close(*results, **tolerances)
    return value


def node_names(node):
    return {node.name()}.union(*(node_names(parent) for parent, _ in node.next_functions if parent))


@given(
    axes=st.integers(1, 3),
    transposed=st.booleans(),
    geometry=st.fixed_dictionaries(
        {name: st.integers(1, 2) for name in ("stride", "dilation", "groups")}
        | {"kernel_size": st.integers(1, 3), "padding": st.integers(0, 1), "bias": st.booleans()}
    ),
    frozen=st.booleans(),
)
def test_convolutions(axes, transposed, geometry, frozen):
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(2, 4, **geometry).double()
    layer.weight.requires_grad_(not frozen)
    assert_like_autograd(layer, torch.randn(2, 2, *[6] * axes, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 2), (2, 3, 3, 2)])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(shape, affine, training):
    layer = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(3, affine=affine).double().train(training)
    if affine:
        layer.weight.data = torch.tensor([-1.5, 0.0, 0.7], dtype=torch.float64)
        nn.init.normal_(layer.bias)
    assert_like_autograd(layer, 3 + 2 * torch.randn(shape, dtype=torch.float64))


@pytest.fixture
def every_tensor_is_large(monkeypatch):
    monkeypatch.setattr("lipreg.functional._tensors._LARGE", 0)


@pytest.fixture
def cudnn_batch_norm():
    """cuDNN's operators and graph node on the CPU, with the kernels that torch decomposes them into."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("cudnn_batch_norm", "cudnn_batch_norm_backward"):
        library.impl(name, decomposition_table[getattr(torch.ops.aten, name).default], "CPU")
    yield torch.cudnn_batch_norm
    library._destroy()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_node_of_cudnn_batch_norm(cudnn_batch_norm, layout, training):
    layer = nn.BatchNorm2d(3).double()
    layer.weight.data = torch.tensor([-1.5, 0.0, 0.7], dtype=torch.float64)
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    x = (3 + 2 * torch.randn(4, 3, 2, 2, dtype=torch.float64)).contiguous(memory_format=layout)
    names = node_names(
        assert_like_autograd(layer, x, lambda x: cudnn_batch_norm(x, *state, training, 0.1, 1e-5)[0]).grad_fn
    )
    assert "CudnnBatchNormBackward0" in names
    assert ("_BatchNormBackward" in names) == training


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cudnn_batch_norm_on_cuda():
    layer, x = nn.BatchNorm2d(3).double().cuda(), torch.randn(4, 3, 5, 5, dtype=torch.float64).cuda()
    assert {"CudnnBatchNormBackward0", "_BatchNormBackward"} <= node_names(assert_like_autograd(layer, x).grad_fn)


@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (lambda: nn.Linear(5, 4), "_DenseWithBias"),
        (lambda: nn.Linear(5, 4, bias=False), "_Dense"),
        (lambda: nn.Linear(5, 4).requires_grad_(False), "_DenseWithBias"),
        (nn.ReLU, "_ReLU"),
        (lambda: nn.ReLU(inplace=True), "_ReLU"),
        (lambda: nn.LeakyReLU(-0.3), "_LeakyReLU"),
        (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), "_MaxPool"),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.usefixtures("every_tensor_is_large")
def test_the_rules_for_large_tensors(layer, rule, layout):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), layer()).double()
    if "Dense" in rule:
        model.insert(1, nn.Flatten(0, 2)).append(nn.Unflatten(0, (2, -1)))
    x = torch.randn(2, 2, 4, 5, dtype=torch.float64).contiguous(memory_format=layout)
    assert f"{rule}Backward" in node_names(assert_like_autograd(model, x).grad_fn)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ x.T @ x @ w,
        lambda x, w: torch.addmm(x, x, w, alpha=2, beta=3),
        lambda x, w: torch.addmm(x, w, x),
    ],
    ids=["of activations", "scaled", "from the left"],
)
@pytest.mark.usefixtures("every_tensor_is_large")
def test_other_matrix_products(product):
    layer = nn.Linear(3, 3).double()
    assert_like_autograd(layer, torch.randn(3, 3, dtype=torch.float64), lambda x: product(x, layer.weight))


@pytest.mark.usefixtures("every_tensor_is_large")
def test_a_dense_network_has_third_derivatives():
    def penalty(weight):
        return jacobian_penalty((x @ weight).relu().tanh(), x, 2)

    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (3, 2)))
    assert torch.autograd.gradgradcheck(penalty, [weight])


def block():
    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(3), nn.GELU())


def test_the_faster_formulas_are_the_ones_in_use():
    value = assert_like_autograd(block(), torch.randn(4, 3, 5, 5), rtol=1e-4, atol=1e-4)
    assert {"_ConvolutionBackward", "_BatchNormBackward"} <= node_names(value.grad_fn)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: x + model(model(x)),
        lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: nn.functional.instance_norm(model(x), weight=model[1].weight),
    ],
    ids=["shared and residual", "channels last", "checkpointed", "instance norm"],
)
def test_networks(forward):
    model = block().double()
    assert_like_autograd(model, torch.randn(4, 3, 5, 5, dtype=torch.float64), lambda x: forward(model, x))


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.usefixtures("every_tensor_is_large")
def test_bfloat16_follows_float32(mixed):
    model, x = block().append(nn.Linear(5, 5)), torch.randn(8, 3, 5, 5)

    def gradients(autocast=False):
        with torch.autocast("cpu", enabled=autocast):
            outputs = model(x.requires_grad_()).flatten(1).sum(1)
            value = jacobian_penalty(outputs, x, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(value, [model[0].weight, model[1].weight, model[1].bias, model[3].weight])

    expected = gradients()
    if not mixed:
        model, x = model.bfloat16(), x.detach().bfloat16()
    for gradient, reference in zip(gradients(mixed), expected, strict=True):
        assert (gradient - reference).norm() < 0.03 * reference.norm()


def test_hardsigmoid_equals_its_definition():
    model, x = nn.Linear(3, 4).double(), (4 * torch.randn(16, 3).double()).requires_grad_()

    def gradients(activation):
        outputs = model(x) * activation(model(x))
        return torch.autograd.grad(jacobian_penalty(outputs, x, 4), [*model.parameters()])

    expected = gradients(lambda z: (z / 6 + 0.5).clamp(0, 1))
    torch.testing.assert_close(gradients(nn.Hardsigmoid()), expected, rtol=1e-6, atol=1e-6)
