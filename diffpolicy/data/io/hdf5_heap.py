"""HDF5 keeps strings and other values of varying length in heaps, and its library loops for ever on a damaged one."""

import io
from typing import Any

SIGNATURE = b"GCOL\x01"
HEADER_BYTES = 16


class HeapCheckingFile(io.FileIO):
    """A file for h5py to read through, which walks each heap before the library does."""

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        if bytes(memoryview(buffer)[: len(SIGNATURE)]) == SIGNATURE:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        end, position = start + self._header(start)[1], start + HEADER_BYTES
        while position + HEADER_BYTES <= end:
            number, size = self._header(position)
            step = HEADER_BYTES + -(-size // 8) * 8 if number else size  # object 0 is the free space
            if not 0 < step <= end - position:
                raise OSError(f"the heap at byte {start} is broken")
            position += step

    def _header(self, position: int) -> tuple[int, int]:
        self.seek(position)
        header = self.read(HEADER_BYTES) or b""
        return int.from_bytes(header[:2], "little"), int.from_bytes(header[8:], "little")
