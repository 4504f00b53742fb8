"""The optimizers of a training session."""
