"""The file that holds an image of the fleet: a heading, and then parts that each have a checksum.

The parts are pickled, since that alone keeps what records share, and reads five times as fast as
JSON. Reading one can make records and nothing else.
"""

import enum
import hashlib
import importlib.metadata
import io
import pickle
import struct
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import msgspec

from moorage_reconciler.model.table import Table
from moorage_reconciler.store.revisions import HEAD

Part = dict[str, list[Any]]
"""Records, by the name of their table."""

_FRAME = struct.Struct("<II")
END = b"\0\0\0\0end."
"""Not all zeros, which a power cut can leave in place of any part."""


class UnusableImage(Exception):
    pass


def heading(token: str, tables: Collection[Table[Any]]) -> bytes:
    """Pickled fields have no names, so only the very code that wrote an image reads it."""
    kinds = msgspec.inspect.multi_type_info([table.record for table in tables])
    code = importlib.metadata.version("moorage"), HEAD, [table.name for table in tables], kinds
    return f"{token} {hashlib.sha256(repr(code).encode()).hexdigest()}\n".encode()


def read_token(file: BinaryIO, tables: Collection[Table[Any]]) -> str:
    line = file.readline(200)
    token = line.partition(b" ")[0].decode(errors="replace")
    if line != heading(token, tables):
        raise UnusableImage("another release wrote it")
    return token


def framed(part: Part) -> bytes:
    data = pickle.dumps(part, protocol=5)
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def read_parts(file: BinaryIO) -> Iterator[Part]:
    while (frame := file.read(_FRAME.size)) != END:
        if len(frame) < _FRAME.size:
            raise UnusableImage("it is cut short")
        size, checksum = _FRAME.unpack(frame)
        if not size or zlib.crc32(data := file.read(size)) != checksum:
            raise UnusableImage("it is damaged")
        yield _RecordsOnly(io.BytesIO(data)).load()


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        is_data = isinstance(found, type) and issubclass(found, msgspec.Struct | enum.Enum | tuple)
        if is_data and module.startswith(("moorage_common.wire.", "moorage_reconciler.model.")):
            return found
        raise UnusableImage(f"it holds a {module}.{name}")
