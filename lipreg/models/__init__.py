"""The architectures of both papers and one for certified training, each a LightningModule on one base."""

from lipreg.models.activations import GroupSort, HalfAbs
from lipreg.models.base import Classifier, Regressor, TrainingOptions
from lipreg.models.centering import Center
from lipreg.models.convolutional import VGG19, PlainCNN, ShallowConvNet, SVHNNet
from lipreg.models.mlp import MLP
from lipreg.models.optimizers import MuonWithAdamW
from lipreg.models.patch_cnn import PatchCNN
from lipreg.models.wide_resnet import WideResNet

__all__ = [
    "MLP",
    "VGG19",
    "Center",
    "Classifier",
    "GroupSort",
    "HalfAbs",
    "MuonWithAdamW",
    "PatchCNN",
    "PlainCNN",
    "Regressor",
    "SVHNNet",
    "ShallowConvNet",
    "TrainingOptions",
    "WideResNet",
]
