"""Paddle's operations, as training on a CPU needs them."""

from yolotiny.model.paddle_ops import PaddleOperations


class TrainingOperations(PaddleOperations):
    """Placeholder."""
