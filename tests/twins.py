"""A copy of a model under torch's own spectral normalization, started from lipreg's vectors."""

import copy

import torch
from torch.nn.utils.parametrizations import spectral_norm


def parametrized_twin(model, handle):
    """torch iterates at the start of a forward pass and lipreg after an update, so lipreg is given one iteration."""
    twin, state = copy.deepcopy(model), handle.state_dict()
    for name, saved in state["layers"].items():
        layer = twin.get_submodule(name)
        layer.weight.data.mul_(saved["gain"])
        method = spectral_norm(layer).parametrizations.weight[0]
        method._v.normal_().div_(method._v.norm())
        start = method._v.clone()
        with torch.no_grad():
            normalized = layer.weight
            model.get_submodule(name).weight.copy_(normalized)
            gain = layer.parametrizations.weight.original.norm() / normalized.norm()
        saved.update(u=method._u.clone(), v=method._v.clone(), gain=gain)
        del saved["sample"]
        method._v.copy_(start)
    handle.load_state_dict(state)
    return twin


def weights_of(model):
    """The weights that the next forward pass uses."""
    return [layer.weight.detach() for layer in model if list(layer.parameters())]
