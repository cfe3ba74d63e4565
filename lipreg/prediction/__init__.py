"""Keep a trained model with its preprocessing, and predict new rows with it."""

from lipreg.prediction.predictions import predict, write_predictions
from lipreg.prediction.stored import CHECKPOINT_KEY, MODEL_FILE, describe, save_model

__all__ = ["CHECKPOINT_KEY", "MODEL_FILE", "describe", "predict", "save_model", "write_predictions"]
