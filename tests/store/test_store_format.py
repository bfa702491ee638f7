"""A store written in format 1. These bytes never change: every later version must read them."""

import base64

from support.store import load

FORMAT_1 = {
    "00000001.manifest": (
        "KLUv/WAdAH0IAAQQhKhkb2N1bWVudMSRW3sic2l6ZSI6MywiY2h1bmtzIjoiMU5UUm05Wkxhek4wcHNHSmNUNnpH"
        "STFPOVo5MkZXUGFtVGpGTEtDTEU5b0RBQUFBIn0sNDQwY3lRUFcyajNiSzAyRldlRGhjZmtieEhMSUdhSHIwN3hE"
        "ZUFGMU14aS81TzRBUV2mxEjU1NGb1ktrM3SmwYlxPrMYjU71n3YVY9qZOMUsoIsT2gMAAABzJA9baPdsrTYVZ4OF"
        "x+RvEcsgZoevTvEN4AXUzGL/k7gBAACpbmV3X3BhY2tzkbU2ZTYxMTQxZWFlMTIxMWY0LnBhY2uscmV1c2VkX3Bh"
        "Y2tzkAQAQBhsCIUJ4yiFCFEZAQAAAAAAAGNrcHRNQU5JAQAAAEpF49ResuCByxHGU2jYuIXuhLU12tH/uCHgtv3U"
        "of7z"
    ),
    "6e61141eae1211f4.pack": (
        "cmF3KLUv/WC4AJUAAFhjb21wcmVzc2VkIAEAqlaLF9TU0ZvWS2szdKbBiXE+sxiNTvWfdhVj2pk4xSygixPaAwAA"
        "AAMAAABzJA9baPdsrTYVZ4OFx+RvEcsgZoevTvEN4AXUzGL/k7gBAAAcAAAAUAAAAAAAAABja3B0UEFDSwEAAADW"
        "nEoII37bvwy5bL+xYAszjwH4YAYqjF7cEtuZixE2gQ=="
    ),
}


def test_format_1_is_readable(store, directory):
    directory.mkdir(parents=True)
    for name, content in FORMAT_1.items():
        (directory / name).write_bytes(base64.b64decode(content))
    store.remove([])
    store.verify(1)
    assert load(store, 1) == [b"raw", b"compressed " * 40]
