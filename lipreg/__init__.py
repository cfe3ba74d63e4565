"""Regularize a neural network by controlling its Lipschitz constant, and measure its complexity."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so a plain PyTorch loop never imports Lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
