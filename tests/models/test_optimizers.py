import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import assert_identical, loader, small_cnn, train, trainer, true_norms

from lipreg import LipschitzProjection
from lipreg.models import Classifier, MuonWithAdamW


class Tokens(nn.Sequential):
    def __init__(self):
        layers = [nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)]
        super().__init__(nn.Embedding(7, 4), *layers)


@pytest.fixture
def in_bfloat16_as_torch_is(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


@pytest.mark.usefixtures("in_bfloat16_as_torch_is")
def test_it_equals_torchs_two_optimizers():
    ours = Tokens()
    theirs = copy.deepcopy(ours)
    hidden = [theirs[1].weight, theirs[4].weight]
    others = [p for p in theirs.parameters() if p not in set(hidden)]
    settings = {"lr": 0.05, "weight_decay": 0.1}
    pair = [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **settings), torch.optim.AdamW(others, **settings)]
    for model, optimizers in ((ours, [MuonWithAdamW(ours, **settings)]), (theirs, pair)):
        for _ in range(4):
            model.zero_grad()
            model(torch.arange(7)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_identical(ours, theirs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.usefixtures("in_bfloat16_as_torch_is")
def test_a_kernel_is_updated_as_the_matrix_of_its_filters(layout):
    convolution, dense = nn.Conv2d(2, 3, 2).to(memory_format=layout), nn.Linear(8, 3)
    dense.weight.data = convolution.weight.detach().flatten(1).clone()
    optimizers = (
        MuonWithAdamW(convolution, 0.1),
        torch.optim.Muon([dense.weight], 0.1, 0, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 3, 8):
        convolution.weight.grad, dense.weight.grad = gradient.view(3, 2, 2, 2), gradient
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(convolution.weight.flatten(1), dense.weight)


def test_in_float32_the_update_is_the_polynomial_of_the_gradients_singular_values(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    layer = nn.Conv1d(4, 9, 1)
    nn.init.zeros_(layer.weight)
    layer.weight.grad = torch.randn(9, 4, 1)
    MuonWithAdamW(layer, lr=1.0).step()
    u, s, vh = torch.linalg.svd(layer.weight.grad[..., 0], full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(layer.weight[..., 0], -0.2 * 3 * (u * s) @ vh, rtol=0, atol=1e-4)


def test_step_hooks_fire_once():
    model, own, every = small_cnn(), [], []
    optimizer = MuonWithAdamW(model)
    optimizer.register_step_post_hook(lambda *args: own.append(1))
    with register_optimizer_step_post_hook(lambda *args: every.append(1)):
        train(model, optimizer)
    assert len(own) == len(every) == len(loader())


@pytest.mark.filterwarnings("ignore:The first projection")
def test_a_constrained_fit_holds_its_bound_and_resumes_exactly():
    def fit(*callbacks, **resume):
        model = Classifier(small_cnn(), optimizer="muon", lr=0.05, radius=0.5, schedule="cosine")
        trainer(LipschitzProjection(1.0, "inf"), *callbacks).fit(model, loader(), **resume)
        return model

    whole = fit(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    assert_identical(fit(ckpt_path="epoch=0.ckpt", weights_only=True), whole)
    assert max(true_norms(whole.network, float("inf")).values()) == pytest.approx(1)
