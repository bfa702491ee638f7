"""The released path of the scheduler protocols. New backends import them from `ckptorch.sdk`."""

from ckptorch.sdk.scheduler import *  # noqa: F403
