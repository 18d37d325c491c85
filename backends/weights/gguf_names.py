"""Names the GGUF models of a hub repository, for `list`, `serve` and `rm` alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# A vision tower, layers that draft, an importance matrix, or a later part of a split file.
NO_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|^\.|-(?!00001)\d{5}-of-\d{5}\.", re.IGNORECASE)
_PART = re.compile(r"-\d{5}(-of-\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(
    r"""
    (?<![a-z0-9])
    (?:(?:ud|mtp)[-._])*  # Unsloth's dynamic mix; a file that includes the draft layers.
    (?:[it]?q\d\w* | (?:mx|nv)fp\d\w* | b?fp?(?:8|16|32))
    (?![a-z0-9])
    """,
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)


@dataclass(frozen=True)
class GgufModel:
    # What follows the colon in owner/repo:TAG.
    tag: str
    # Its paths in the repository: one, or the parts of a split file in order.
    files: tuple[str, ...]

    def is_named(self, tag: str) -> bool:
        return tag.lower() in (self.tag.lower(), _long_tag(self.files[0]).lower())


def gguf_models(paths: Iterable[str]) -> list[GgufModel]:
    """Return the models among a repository's files, each tagged with its type.

    Of several with one type, the shortest file name gets that tag, and the others their whole name.
    """
    parts: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(paths):
        first = _PART.sub(r"-00001\1", path)
        if first.lower().endswith(".gguf") and not NO_MODEL.search(_file_name(first)):
            parts[first].append(path)
    models: dict[str, GgufModel] = {}
    for first in sorted(parts, key=lambda path: (len(_file_name(path)), len(path), path)):
        types = _TYPE.findall(first)
        tag = types[-1].upper() if types else _long_tag(first)
        if tag in models:
            tag = _long_tag(first)
        models[tag] = GgufModel(tag, tuple(parts[first]))
    return list(models.values())


def model_named(tag: str, models: Iterable[GgufModel]) -> GgufModel | None:
    return next((model for model in models if model.is_named(tag)), None)


def model_ending_in(tag: str, models: Iterable[GgufModel]) -> GgufModel | None:
    """Find a model by the end of its name, as llama.cpp finds UD-Q4_K_XL by Q4_K_XL.

    Never use it to choose what to delete.
    """
    ending = re.compile(rf"[-._]{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    return next((model for model in models if ending.search(model.files[0])), None)


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _long_tag(path: str) -> str:
    return re.sub(r"[^\w.-]", "-", path[: -len(".gguf")])
