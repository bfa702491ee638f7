"""The `dmtcp` engine: dynamically linked programs, with no need of namespaces or privileges."""

from ckptorch_dmtcp.engine import DmtcpEngine

__all__ = ["DmtcpEngine"]
