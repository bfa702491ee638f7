"""Requests to a running job. Each is an empty file, so any host that sees the job can ask."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Kind = Literal["checkpoint", "pause", "park", "cancel"]
"""`park` is a pause that goes ahead even if the save fails."""


class Request(NamedTuple):
    kind: Kind
    token: str


class Requests:
    def __init__(self, directory: Path) -> None:
        self._directory = directory / "requests"

    def post(self, kind: Kind) -> Request:
        request = Request(kind, os.urandom(6).hex())
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._path(request).touch(mode=0o600)
        return request

    def pending(self, *kinds: Kind) -> list[Request]:
        names = []
        with suppress(FileNotFoundError):
            names = os.listdir(self._directory)
        return [
            Request(kind, name.partition("-")[2])
            for kind in kinds or get_args(Kind)
            for name in names
            if name.startswith(f"{kind}-")
        ]

    def withdraw(self, *requests: Request) -> None:
        for request in requests:
            self._path(request).unlink(missing_ok=True)

    def _path(self, request: Request) -> Path:
        return self._directory / "-".join(request)
