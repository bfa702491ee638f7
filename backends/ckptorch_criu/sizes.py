"""Lets CRIU reopen a file whose size has changed, as an input or a shared log may have.

CRIU (4.2.1) refuses that and has no option for it, but it checks only the sizes that files.img
holds. That image is two magic numbers, and then protocol buffers, each after its length.
"""

import struct
from collections.abc import Iterator

IMAGE = "files.img"

_MAGIC_BYTES = 8
_LENGTH = struct.Struct("=I")
_REGULAR_FILE, _NAME, _SIZE = 3, 6, 8  # Field numbers in file_entry and reg_file_entry.
_VARINT, _BYTES = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# A process that has mapped one of these, such as the locales, must not get another node's version.
_SYSTEM = (b"/usr/", b"/lib", b"/etc/", b"/var/lib/", b"/var/cache/")


def without_sizes(image: bytes) -> bytes:
    parts, position = [image[:_MAGIC_BYTES]], _MAGIC_BYTES
    while position < len(image):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(image, position)[0]
        entry = b"".join(
            _without_size(value) if number == _REGULAR_FILE else whole
            for number, value, whole in _fields(image[start:position])
        )
        parts += [_LENGTH.pack(len(entry)), entry]
    return b"".join(parts)


def _without_size(regular_file: bytes) -> bytes:
    fields = list(_fields(regular_file))
    is_systems = any(number == _NAME and value.startswith(_SYSTEM) for number, value, _ in fields)
    kept = b"".join(whole for number, _, whole in fields if is_systems or number != _SIZE)
    return _varint(_REGULAR_FILE << 3 | _BYTES) + _varint(len(kept)) + kept


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each field's number, its value, and all its bytes."""
    end = 0
    while (start := end) < len(message):
        tag, value = _read_varint(message, start)
        if tag & 7 == _VARINT:
            _, end = _read_varint(message, value)
        elif tag & 7 == _BYTES:
            length, value = _read_varint(message, value)
            end = value + length
        else:
            end = value + _FIXED_BYTES[tag & 7]
        yield tag >> 3, message[value:end], message[start:end]


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    number = data[position] & 0x7F
    if data[position] < 0x80:
        return number, position + 1
    rest, end = _read_varint(data, position + 1)
    return rest << 7 | number, end


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
