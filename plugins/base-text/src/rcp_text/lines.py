"""Lines of text as people save them: compressed or not, with any byte order mark or line end."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import rcp

__all__ = ["read_lines"]

MAX_LINE_CHARACTERS = 1 << 26
_BLOCK = 1 << 16
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path, strict: bool = True) -> Iterator[str]:
    """Each line without its end. Only a line feed, with or without a return before it, ends one.

    Unless `strict`, bytes that are not UTF-8 arrive as lone surrogates.
    """
    pending: list[str] = []
    waiting = number = 0
    for text in _decoded(path, "strict" if strict else "surrogateescape"):
        *whole, rest = text.split("\n")
        if whole:
            whole[0] = "".join([*pending, whole[0]])
            pending, waiting = [], 0
            number += len(whole)
            yield from (line.removesuffix("\r") for line in whole)
        pending.append(rest)
        waiting += len(rest)
        if waiting > MAX_LINE_CHARACTERS:
            raise rcp.InputError(
                f"{path}:{number + 1}: the line is over {MAX_LINE_CHARACTERS:,} characters long",
                "Split it; a large JSON array can be saved as JSON lines.",
            )
    last = "".join(pending)
    if number == 0 and "\r" in last.rstrip("\r"):
        raise rcp.InputError(
            f"{path}: its lines end in carriage returns alone",
            "Save it with Unix or Windows line ends.",
        )
    if last:
        yield last.removesuffix("\r")


def _decoded(path: Path, errors: str) -> Iterator[str]:
    lines = 1
    with open_bytes(path) as stream:
        block = stream.read(_BLOCK)
        encoding = next((name for bom, name in _BOMS if block.startswith(bom)), "utf-8")
        block = block.removeprefix(codecs.BOM_UTF8)
        if encoding == "utf-8" and block[:1024].count(0) * 8 > len(block[:1024]):
            raise rcp.InputError(
                f"{path} is binary, or UTF-16 without a byte order mark", "Save it as UTF-8 text."
            )
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        while True:
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                lines += error.object.count(b"\n", 0, error.start)
                raise rcp.InputError(
                    f"{path}:{lines}: not valid {encoding.upper()}",
                    "Convert the file to UTF-8, for example with iconv.",
                ) from None
            lines += text.count("\n")
            yield text
            if not block:
                return
            block = stream.read(_BLOCK)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed according to its content rather than its name."""
    import zstandard

    try:
        with path.open("rb") as file:
            magic = file.peek(10)[:10]
            stream: Any = file
            if magic.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            elif magic.startswith(b"\xfd7zXZ\0"):
                stream = lzma.LZMAFile(file)  # noqa: SIM115
            elif magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
                stream = bz2.BZ2File(file)
            elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
                stream = io.BufferedReader(_Zstd(file))
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise rcp.InputError(
                f"cannot read {path}: {error.strerror}", "Check the file."
            ) from None
        raise rcp.InputError(f"{path} is damaged or cut off: {error}", "Fetch it again.") from None


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut off for a shorter one."""

    def __init__(self, file: IO[bytes]) -> None:
        import zstandard

        self._file = file
        self._library = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._ready, self._unused = memoryview(b""), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # Small reads bound the memory that highly compressed data can claim.
            data, self._unused = self._unused or self._file.read(1 << 12), b""
            if not data:
                if self._frame:
                    raise EOFError("the last frame is incomplete")
                return 0
            self._frame = self._frame or self._library.decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
