"""The one training loop: history, progress, checkpoints and divergence."""
