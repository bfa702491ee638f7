"""The private network of a group that spans nodes. docs/internals/groups.md describes it."""
