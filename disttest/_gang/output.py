"""Reads what a rank has printed."""

from __future__ import annotations

import codecs
import os
import re
import sys
from pathlib import Path

_HEAD_BYTES = 8_000
_TAIL_BYTES = 24_000
_LARGEST_LOG = 16 * 2**20
_LONGEST_LIVE_LINE = 1 << 16
# A progress bar ends its lines with a carriage return alone.
_LINE_END = re.compile(r"(?<=\n)|(?<=\r)(?=[^\n])")
_GLOO_GREETING = re.compile(r"^\[Gloo\] Rank \d+ is connected to .*\n", re.M)


class RankOutput:
    """The file that has a rank's stdout and stderr."""

    def __init__(self, path: Path, live_prefix: str | None) -> None:
        self._fd = os.open(path, os.O_RDONLY | os.O_CREAT)
        self._live_prefix = live_prefix
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._taken = self._peeked = 0
        self._shown = 0
        self._partial_line = ""

    def show_live(self, to_the_end: bool = False) -> None:
        if self._live_prefix is None:
            return
        end = os.fstat(self._fd).st_size
        while self._shown < end and (data := os.pread(self._fd, _LONGEST_LIVE_LINE, self._shown)):
            self._shown += len(data)
            text = _GLOO_GREETING.sub("", self._partial_line + self._decoder.decode(data))
            *lines, self._partial_line = _LINE_END.split(text)
            self._print(lines)
            if len(self._partial_line) >= _LONGEST_LIVE_LINE:
                self._print_partial_line()
        if to_the_end:
            self._print_partial_line()

    def peek(self) -> str:
        """What was printed since `forget`, with the middle left out if it is huge."""
        start, end = self._taken, os.fstat(self._fd).st_size
        self._peeked = end
        left_out = end - start - _HEAD_BYTES - _TAIL_BYTES
        if left_out > 0:
            gap = f"\n[{left_out} bytes left out]\n"
            text = self._text(start, _HEAD_BYTES) + gap + self._text(end - _TAIL_BYTES, _TAIL_BYTES)
        else:
            text = self._text(start, end - start) if end > start else ""
        return _GLOO_GREETING.sub("", text)

    def peek_bytes(self) -> bytes:
        """What `peek` last read, as it was written; or the end of it, if it is enormous."""
        start = max(self._taken, self._peeked - _LARGEST_LOG)
        return os.pread(self._fd, self._peeked - start, start)

    def forget(self) -> None:
        self._taken = self._peeked

    def close(self) -> None:
        os.close(self._fd)

    def _text(self, start: int, length: int) -> str:
        return os.pread(self._fd, length, start).decode(errors="backslashreplace")

    def _print_partial_line(self) -> None:
        if self._partial_line:
            self._print([f"{self._partial_line}\n"])
            self._partial_line = ""

    def _print(self, lines: list[str]) -> None:
        text = "".join(f"{self._live_prefix}{line}" for line in lines)
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
