"""A job as typed values, and the tree of text from which they are read."""
