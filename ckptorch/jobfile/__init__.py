"""Reads job files and sweep files into the typed values of `ckptorch.spec`."""
