"""`data.kinds`: the user's word on what a key is, in place of the guess."""

from collections.abc import Mapping
from dataclasses import replace

from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.errors import require, suggest


def with_kinds(source: EpisodeSource, kinds: Mapping[str, str]) -> EpisodeSource:
    """Keys that the source lacks are passed over."""
    view = View(source)
    view.keys = keys = dict(source.keys)
    for key, kind in kinds.items():
        require(
            kind in MODALITIES.names(), f"data.kinds: there is no kind '{kind}'. {suggest(kind, MODALITIES.names())}"
        )
        if (info := keys.get(key)) and info.kind != kind:
            holds = "numbers" if info.is_numeric else f"{info.dtype} of shape {info.shape}"
            require(info.is_numeric and kind != "text", f"'{key}' holds {holds}, so data.kinds cannot make it {kind}.")
            keys[key] = replace(info, declared_kind=kind)
    return view
