"""`ckptorch check`: whether a program survives repeated cycles, and ends as a plain run does."""
