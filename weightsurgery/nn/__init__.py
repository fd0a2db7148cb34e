"""Residuals inside live torch models."""

from weightsurgery.errors import need

need("torch", extra="torch", purpose="weightsurgery.nn")

from weightsurgery.nn.live import LiveBank  # noqa: E402
from weightsurgery.nn.state import state_dict  # noqa: E402
from weightsurgery.nn.svft import SVFT  # noqa: E402

__all__ = ["SVFT", "LiveBank", "state_dict"]
