"""Reads what `torch.save` wrote without running any of it.

A pickle is a program that calls whatever it names. Here no name is ever imported: one on the allow-list yields an empty
class that records its arguments, and any other is refused. Tensors are read afterwards, and only those asked for.
"""

import math
import pickle
import re
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import torch
from torch import Tensor

from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import LFS_POINTER, starts_with

ALLOWED = re.compile(
    r"torch\.\w+Storage|torch\.(Size|device)|torch\._utils\._rebuild_(tensor_v2|parameter)"
    r"|omegaconf\.(base|dictconfig|listconfig|nodes)\.(\w*Metadata|\w+Config|\w+Node)"
    r"|collections\.(OrderedDict|defaultdict|Counter)|typing\.(Any|Dict|List)|pathlib\.(_local\.)?\w*Path"
    r"|(builtins|__builtin__)\.(dict|list|tuple|set|bool|int|long|float|str|unicode|bytes|object)|_codecs\.encode"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|dill\._dill\.(_load_type|_create_array)"
)
DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.BoolStorage": torch.bool,
}
SAVE_LESS = "If you trust the file, save its `cfg` and `state_dicts` alone and import that."
MAX_PICKLE_BYTES = 16 * 2**20
"""Tensors lie outside it, so a real one is below a megabyte."""


class Stub:
    """Takes the place of an object: how it would have been called, and what it would have been given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value


def unwrapped(node: Any) -> Any:
    """The dict, list or value in an OrderedDict or in one of OmegaConf's nodes. What it holds may be wrapped again."""
    if not isinstance(node, Stub):
        return node
    if node.name.startswith("omegaconf.") and isinstance(node.state, dict):
        return node.state.get("_content", node.state.get("_val"))
    return node.items if node.name.startswith("collections.") else node


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The compiled one fills a table up to whatever index a file names: 64 GB at worst."""

    def find_class(self, module: str, name: str) -> type[Stub]:
        full_name = f"{module}.{name}"
        if not ALLOWED.fullmatch(full_name):
            raise UserError(f"It asks for {full_name[:100]!r}, which could run code. Nothing was run. {SAVE_LESS}")
        return type("Stub", (Stub,), {"name": full_name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


class Archive:
    """An open file of `torch.save`'s. `content` is what was saved, with stubs for its objects."""

    def __init__(self, archive: ZipFile) -> None:
        found = [entry for entry in archive.infolist() if re.fullmatch(r"[^/]*/data\.pkl", entry.filename)]
        require(len(found) == 1, "It is a zip file, but not a checkpoint. Unpack it, and give the checkpoint inside.")
        require(found[0].file_size <= MAX_PICKLE_BYTES, f"It holds too much besides tensors. {SAVE_LESS}")
        self._zip, self._folder = archive, found[0].filename.removesuffix("data.pkl")
        try:
            with archive.open(found[0]) as file:
                self.content = _Unpickler(file).load()
        except UserError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"It is damaged ({type(error).__name__}). Copy or download it again.") from error

    def holds(self, record: str) -> bool:
        return self._folder + record in self._zip.namelist()

    def tensors(self, state_dict: dict[Any, Any]) -> dict[str, Tensor]:
        storages: dict[tuple[str, str], Tensor] = {}
        tensors = {}
        for name, record in state_dict.items():
            try:
                tensors[str(name)] = self._tensor(record, storages)
            except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, BadZipFile) as error:
                raise UserError(f"Its entry {name!r:.100} is damaged or is no tensor. Copy the file again.") from error
        return tensors

    def _tensor(self, record: Stub, storages: dict[tuple[str, str], Tensor]) -> Tensor:
        if record.name == "torch._utils._rebuild_parameter":
            record = record.arguments[0]
        (_, kind, key, _, length), offset, shape, stride, *_ = record.arguments
        dtype, entry = DTYPES[kind.name], self._zip.getinfo(f"{self._folder}data/{key}")
        stored = entry.compress_type == ZIP_STORED and entry.file_size == int(length) * dtype.itemsize
        # A stride of zero could make a few bytes stand for any amount of memory.
        fits = all(isinstance(side, int) for side in shape) and math.prod(shape) <= max(length, 2**10)
        if not (stored and fits):
            raise ValueError("torch would not have written this storage for this tensor")
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        if (key, kind.name) not in storages:
            storages[key, kind.name] = torch.frombuffer(bytearray(self._zip.read(entry)), dtype=dtype)
        return storages[key, kind.name].as_strided(shape, stride, offset)


def open_zip(path: Path) -> ZipFile:
    require(not starts_with(path, LFS_POINTER), "It is a Git LFS pointer. Run `git lfs pull`.")
    try:
        return ZipFile(path)
    except BadZipFile as error:
        raise UserError("It is cut short, or is not a checkpoint of torch 1.6 or later. Copy it again.") from error
