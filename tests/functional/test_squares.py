"""The L2 penalty's gradient on weights so large that it is added in place, against autograd's own."""

import os

import pytest
import torch
from ranks import on_two_ranks
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from lipreg.functional import l2_penalty


def by_autograd(weights):
    return sum(weight.square().sum() for weight in weights)


class Wide(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (nn.Parameter(torch.randn(512, 256, dtype=torch.float64) / 20) for _ in range(2))
        self.x, self.penalty = torch.randn(2, 512, dtype=torch.float64, requires_grad=True), penalty

    def term(self):
        return 0.1 * self.penalty([self.a, self.b])

    def fit(self, x):
        return (x @ self.a).tanh().sum()  # only the penalty uses `b`

    def forward(self, scale=1):
        return self.fit(scale * self.x) + self.term()


def twice(model):
    loss = model() + model.term()
    loss.backward(retain_graph=True)
    loss.backward()


def one_gradient_tensor_for_both(model):
    ((model.x @ (model.a + model.b)).tanh().sum() + model.term()).backward()


def sparse(model):
    (nn.functional.embedding(torch.tensor([1, 5]), model.a, sparse=True).sum() + model.term()).backward()


def reentrant(model):
    (checkpoint(model.fit, model.x, use_reentrant=True) + model.term()).backward()


def hooked(model):
    model.a.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    model.b.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad.sign()))
    model().backward()


def functional(model):
    gradient = torch.autograd.grad(model(), model.a)
    model().backward(inputs=[model.b])
    return gradient


def second_order(model):
    model().backward(create_graph=True)
    return torch.autograd.grad(model.a.grad.sum(), model.a)


def after_a_failed_pass(model):
    fit = model.fit(model.x)
    fit.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failed := fit + model.term()).backward()
    model.zero_grad()
    model().backward()
    return failed


def frozen(model):
    model.b.requires_grad_(False)
    model().backward()


def compiled(model):
    torch.compile(model, backend="aot_eager", fullgraph=True)().backward()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "use",
    [
        twice,
        one_gradient_tensor_for_both,
        sparse,
        reentrant,
        hooked,
        functional,
        second_order,
        after_a_failed_pass,
        frozen,
        compiled,
    ],
)
def test_gradients_equal_autograds(use):
    ours, reference = ((use(model), model.a.grad, model.b.grad) for model in (Wide(l2_penalty), Wide(by_autograd)))
    torch.testing.assert_close(ours, reference)


def test_ddp_averages_it_with_the_rest():
    def gradients(penalty, rank, **options):
        model = nn.parallel.DistributedDataParallel(Wide(penalty), **options)
        with model.no_sync():
            model(rank).backward()
        ((1 + rank) * model()).backward()
        return [weight.grad for weight in model.parameters()]

    def run():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        options = [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}]
        return [[gradients(penalty, rank, **each) for each in options] for penalty in (l2_penalty, by_autograd)]

    for pair in on_two_ranks(run):
        torch.testing.assert_close(*pair)


def test_backward_allocates_one_gradient_for_each_weight():
    model = Wide(l2_penalty)
    loss = model()
    with profile(profile_memory=True) as profiler:
        loss.backward()
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())
    assert allocated == pytest.approx(2 * model.a.nbytes, rel=0.05)
