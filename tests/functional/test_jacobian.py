import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lipreg.functional import jacobian_forward, jacobian_penalty


def by_loop(model, x):
    """Each sample's explicit Jacobian."""
    jacobians = [torch.autograd.functional.jacobian(model, s[None], create_graph=True) for s in x]
    return sum(jacobian.square().sum() for jacobian in jacobians) / len(x)


def network(outputs=3, middle=None):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 3, 2), middle or nn.Identity(), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(9, outputs)).double()


def batch(samples=4):
    return torch.randn(samples, 2, 4, dtype=torch.float64)


@given(outputs=st.integers(1, 7), spare=st.integers(0, 2), samples=st.integers(1, 3))
def test_value_and_gradient_are_exact_with_a_direction_per_output(outputs, spare, samples):
    model, x = network(outputs), batch(samples)
    logits, value = jacobian_forward(model, x, outputs + spare)
    expected = by_loop(model, x)
    torch.testing.assert_close(logits, model(x))
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, list(model.parameters()), materialize_grads=True) for v in (value, expected))
    )
    torch.testing.assert_close(jacobian_forward(model, torch.cat([x, x]), outputs)[1], value)


@pytest.mark.parametrize("projections", [1, 2, 4])
def test_value_and_gradient_are_unbiased(projections):
    model, x = network(5), batch()
    weight = model[-1].weight
    weight.data *= torch.tensor([[1.0], [4.0], [0.1], [2.0], [0.5]])
    value = jacobian_forward(model, x.repeat(10_000, 1, 1), projections)[1]
    expected = by_loop(model, x)
    assert value.item() == pytest.approx(expected.item(), rel=0.01)
    gradient, expected_gradient = (torch.autograd.grad(v, weight)[0] for v in (value, expected))
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_train_mode_batch_norm_does_not_cancel_and_runs_once():
    model, x = network(middle=nn.BatchNorm1d(3)), batch(16)
    values = [jacobian_forward(model, x)[1].item() for _ in range(200)]
    assert model[1].num_batches_tracked == 200
    expected = torch.autograd.functional.jacobian(model, x).square().sum().item() / len(x)
    assert sum(values) / len(values) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_measures_without_gradients(mode):
    model, x = network(), batch()
    with mode():
        logits, value = jacobian_forward(model, x.clone(), 3)
    assert not logits.requires_grad
    assert not value.requires_grad
    torch.testing.assert_close(value, by_loop(model, x))


def test_inputs_are_left_alone():
    x = batch()
    before = x.clone()
    jacobian_forward(nn.Sequential(nn.ReLU(inplace=True), network()), x)[1].backward()
    assert torch.equal(x, before)
    assert not x.requires_grad


def test_the_loss_still_reaches_what_made_the_inputs():
    model, x = network(), batch().requires_grad_()
    logits, _ = jacobian_forward(model, 2 * x)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (logits, model(2 * x))))


def test_a_generator_replaces_the_global_random_state():
    model, x = network(), batch()
    state = torch.get_rng_state()
    first, again, other = (
        jacobian_forward(model, x, 2, generator=torch.Generator().manual_seed(seed))[1] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_float16_stays_finite():
    model = nn.Linear(64, 1, bias=False).half()
    nn.init.constant_(model.weight, 300.0)
    value = jacobian_forward(model, torch.zeros(8, 64).half())[1]
    value.backward()
    assert value == 64 * 300.0**2
    assert (model.weight.grad == 600).all()


def test_bad_arguments_are_named():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(TypeError, match="int64 have no Jacobian"):
        jacobian_forward(nn.Identity(), torch.tensor([[0, 1]]))
    with pytest.raises(TypeError, match="int64 have no Jacobian"):
        jacobian_penalty(2 * x, x.long())
    with pytest.raises(TypeError, match="tuple have no Jacobian"):
        jacobian_forward(nn.Identity(), (x, x))
    with pytest.raises(TypeError, match=r"No gradient reaches the inputs.*no_grad"):
        jacobian_forward(lambda inputs: inputs.detach() * x, x.detach())
    with pytest.raises(ValueError, match="requires_grad_"):
        jacobian_penalty(2 * x, x.detach())
    for projections in (0, 1.5):
        with pytest.raises(ValueError, match="projections must be a whole number"):
            jacobian_penalty(2 * x, x, projections)


def test_samples_are_counted_in_the_outputs_when_time_comes_first():
    rnn, x = nn.GRU(3, 2), torch.randn(7, 4, 3, requires_grad=True)
    expected = by_loop(lambda batch: rnn(batch.transpose(0, 1))[0][-1], x.transpose(0, 1))
    torch.testing.assert_close(jacobian_penalty(rnn(x)[0][-1], x, projections=2), expected)


def gradients(value, model):
    return torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)


class Attention(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2))
        self.head, self.run = nn.Linear(8, 3), run

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x.flatten(1))


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


@pytest.mark.parametrize(
    "run", [checkpointed, lambda block, x: checkpointed(lambda y: checkpointed(block, y), x)], ids=["once", "nested"]
)
def test_checkpointed_attention_beside_passes_with_the_fused_kernel(run):
    def gradient(model):
        x = batch()
        logits, value = jacobian_forward(model, model(x).repeat(1, 3)[:, :8].view_as(x), 3)
        return gradients(logits.square().mean() + value + model(x).square().mean(), model)

    torch.testing.assert_close(gradient(Attention(run).double()), gradient(Attention().double()))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_after_fused_attention_the_value_is_right_and_backward_says_what_to_do():
    model, x = Attention().double(), batch().requires_grad_()
    value = jacobian_penalty(model(x), x, 3)
    with pytest.raises(RuntimeError, match=r"ScaledDotProduct.* has none.*jacobian_forward.*SDPBackend.MATH"):
        value.backward()
    with sdpa_kernel(SDPBackend.MATH):
        outputs, expected = model(x), by_loop(model, x)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradients(jacobian_penalty(outputs, x, 3), model), gradients(expected, model))


def test_a_recurrent_layer_leaves_the_precision_switches_alone(monkeypatch):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            seen.append((torch.backends.cudnn.enabled, torch.backends.cudnn.fp32_precision))
            return super().forward(x)[0][:, -1]

    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    model, x, seen = Recurrent(4, 3, batch_first=True).double(), batch(), []
    value = jacobian_forward(model, x, 3)[1]
    torch.testing.assert_close(value, by_loop(model, x))
    assert seen[:2] == [(False, "ieee"), (True, "ieee")]


def test_it_can_be_called_from_a_compiled_step():
    model = network()
    step = torch.compile(lambda x: 2 * jacobian_forward(model, x, 3)[1], backend="eager")
    for x in (batch(), batch(3)):
        torch.testing.assert_close(gradients(step(x), model), gradients(2 * by_loop(model, x), model))


def test_measuring_keeps_no_matrix_of_attention_weights():
    model, x, shapes = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 7, 4), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each)
    with torch.no_grad(), hooks:
        value = jacobian_forward(model, x, 28)[1]
    assert shapes
    assert not any(shape[-2:] == (7, 7) for shape in shapes)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(value, by_loop(model, x))


def test_several_tensors_count_as_one_input():
    model, x = network(), batch()
    halves = [half.requires_grad_() for half in x.split(1, 1)]
    torch.testing.assert_close(jacobian_penalty({"logits": model(torch.cat(halves, 1))}, halves, 3), by_loop(model, x))


def test_complex_outputs_count_with_both_parts():
    assert jacobian_forward(lambda x: (3 + 4j) * x, torch.randn(4, 1), 2)[1].item() == pytest.approx(25)


def test_further_inputs_are_held_fixed():
    def field(t, x, shift):
        return t * x + shift

    t, x = torch.full((4, 1), 3.0), torch.randn(4, 2)
    assert jacobian_forward(field, x, args=(x,), kwargs={"t": t})[1] == 18
    assert jacobian_forward(field, {"t": t, "x": x, "shift": x, "labels": t})[1] == 18


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen embeddings"])
@pytest.mark.parametrize("saving", [False, True], ids=["", "checkpointed"])
@pytest.mark.parametrize("kind", ["gpt2", "distilbert"])
def test_tokens_have_their_jacobian_at_the_embeddings(kind, saving, frozen):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_dim": 8}
    config = AutoConfig.for_model(kind, **sizes, pad_token_id=0, initializer_range=0.5, use_cache=False)
    for name in config.to_dict():
        if "drop" in name:
            setattr(config, name, 0.0)
    model = AutoModelForSequenceClassification.from_config(config).double().train()
    model.get_input_embeddings().requires_grad_(not frozen)
    tokens, mask = torch.randint(1, 11, (2, 4)), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
    with sdpa_kernel(SDPBackend.MATH):
        jacobian = torch.autograd.functional.jacobian(
            lambda vectors: model(inputs_embeds=vectors, attention_mask=mask).logits,
            model.get_input_embeddings()(tokens),
            create_graph=True,
        )
    expected = jacobian.square().sum() / 2
    if saving:
        model.gradient_checkpointing_enable()
    result, value = jacobian_forward(model, {"input_ids": tokens, "attention_mask": mask}, 2)
    torch.testing.assert_close(result.logits, model(tokens, attention_mask=mask).logits)
    torch.testing.assert_close((value, gradients(value, model)), (expected, gradients(expected, model)))
    with torch.inference_mode():
        result, measured = jacobian_forward(model, tokens.clone(), 2, kwargs={"attention_mask": mask.clone()})
    assert not result.logits.requires_grad
    torch.testing.assert_close(measured, expected)
