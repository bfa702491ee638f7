"""Decides which node runs each part of a group. Pure: no clock and no I/O."""

from collections.abc import Mapping

# For the part's supervisor and switch, for a save, and for the members to grow a little.
_OWN_BYTES = 128 << 20
_GROWTH = 1.25


def place(
    sizes: Mapping[str, int], room: Mapping[str, int], before: Mapping[str, str]
) -> dict[str, str] | None:
    """The node of each part, or None if they do not fit.

    `sizes` is the memory of each part, and `room` that of each node that can be used. A part stays
    where it was `before`, since its copy of the last cut is there. Any other takes an empty node,
    or else shares the one with the most memory left.
    """
    placed = {part: node for part, node in before.items() if node in room}

    def need(part: str) -> int:
        return int(_GROWTH * sizes[part]) + _OWN_BYTES

    def left(node: str) -> int:
        return room[node] - sum(need(part) for part in placed if placed[part] == node)

    for part in (part for part in sizes if part not in placed):
        empty = [node for node in room if node not in placed.values()]
        fitting = [node for node in room if left(node) >= need(part)]
        if not (empty or fitting):
            return None
        placed[part] = empty[0] if empty else max(fitting, key=left)
    return {part: placed[part] for part in sizes}
