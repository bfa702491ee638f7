"""The `stan` engine: continues a CmdStan `sample` command from its draws."""

from ckptorch_stan.engine import StanEngine

__all__ = ["StanEngine"]
