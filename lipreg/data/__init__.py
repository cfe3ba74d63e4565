"""Data for training under input noise: named sets, users' tables and arrays, served in whole batches."""

from lipreg.data.datamodule import NoisyDataModule
from lipreg.data.named import NAMES
from lipreg.data.noise import NOISE_KINDS, add_noise

__all__ = ["NAMES", "NOISE_KINDS", "NoisyDataModule", "add_noise"]
