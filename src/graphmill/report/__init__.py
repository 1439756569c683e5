"""The HTML report on a trained model."""
