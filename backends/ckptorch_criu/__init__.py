"""The `criu` engine: whole process trees, without root, in user, PID and mount namespaces."""

from ckptorch_criu.engine import CriuEngine

__all__ = ["CriuEngine"]
