"""`ckptorch check`: compares a program that is stopped and restored with a plain run of it."""
