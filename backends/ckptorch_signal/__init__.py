"""The `signal` engine, for programs that save themselves. It takes no process image."""

from ckptorch_signal.engine import SignalEngine

__all__ = ["SignalEngine"]
