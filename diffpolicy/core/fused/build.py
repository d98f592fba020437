"""Compiles the kernel for this processor on first use, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
FLAGS = (
    "-O3",
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
)
# Elsewhere a second OpenMP runtime beside torch's can abort the process.
THREADED = platform.system() == "Linux"
_one_build = Lock()  # threads that decode frames may all ask at once


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "diffpolicy"


@cache
def load_kernel() -> ctypes.CDLL | None:
    """None if there is no working C++ compiler, or if DIFFPOLICY_KERNEL=0."""
    if os.environ.get("DIFFPOLICY_KERNEL") == "0":
        return None
    try:
        try:
            with _one_build:
                library = _build(cache_folder())
        except (OSError, RuntimeError):  # no home folder to write to
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                library = _build(Path(folder))
    except (OSError, subprocess.SubprocessError) as error:
        warnings.warn(
            f"diffpolicy could not build its CPU kernel ({type(error).__name__}), so networks run in plain "
            "PyTorch, two to four times slower. Install g++, or set DIFFPOLICY_KERNEL=0 to hide this.",
            stacklevel=1,
        )
        return None
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    library.packed_size.argtypes, library.packed_size.restype = [pointer], index
    library.pack.argtypes = [pointer] * 3
    library.forward.argtypes = [pointer, index]
    library.backward.argtypes = [pointer, pointer, index]
    library.muon.argtypes = [pointer, index, pointer]
    library.keypoints_forward.argtypes = [index] * 5 + [pointer] * 4
    library.keypoints_backward.argtypes = [index] * 5 + [pointer] * 7
    library.image_forward.argtypes = [pointer, index, index, *[pointer] * 3]
    library.image_backward.argtypes = [pointer, index, index, *[pointer] * 5]
    library.shift_frames.argtypes = [index] * 4 + [pointer] * 3
    library.repaint.argtypes = [index] * 4 + [pointer] * 5 + [ctypes.c_float] * 2 + [pointer]
    library.recolour.argtypes = [index] * 3 + [pointer] * 3
    library.resize.argtypes = [index] * 6 + [pointer] * 2
    return library


def _build(folder: Path) -> ctypes.CDLL:
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *FLAGS,
        "-fopenmp" if THREADED else "-fopenmp-simd",
        "-march=native",
    ]
    # The predefined macros name the instruction sets, which differ among machines that share a home folder.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    inputs = command, sorted(macros.splitlines()), [source.read_bytes() for source in SOURCES]
    name = hashlib.sha256(repr(inputs).encode()).hexdigest()
    stem = f"kernel_{name[:16]}"
    for library in folder.glob(f"{stem}_*.so"):
        if library.stem == f"{stem}_{_checksum(library)}":  # loading a file that was cut short kills the process
            return ctypes.CDLL(str(library))
        library.unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch) / f"{stem}.so"
        _run([*command, *(str(source) for source in SOURCES if source.suffix == ".cpp"), "-o", str(draft)])
        return ctypes.CDLL(str(draft.replace(folder / f"{stem}_{_checksum(draft)}.so")))


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout
