"""The released path of the engine protocols. New backends import them from `ckptorch.sdk`."""

from ckptorch.sdk.engine import *  # noqa: F403
