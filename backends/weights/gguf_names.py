"""Names the GGUF models of a hub repository, for `list`, `serve` and `rm` alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

# A vision tower, layers that draft, an importance matrix, or a later part of a split file.
NO_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|^\.|-(?!00001)\d{5}-of-\d{5}\.", re.IGNORECASE)
PART = re.compile(r"-\d{5}(-of-\d{5})(?=\.gguf$)", re.IGNORECASE)
TYPE = re.compile(
    r"""
    (?<![a-z0-9])
    (?:(?:ud|mtp)[-._])*  # Unsloth's dynamic mix; a file that includes the draft layers.
    (?:[it]?q\d\w* | (?:mx|nv)fp\d\w* | b?fp?(?:8|16|32))
    (?![a-z0-9])
    """,
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)
# For a name without a type: the first of these that there is.
_USUAL_TAGS = ("Q4_K_M", "Q4_0", "MXFP4", "Q8_0")


@dataclass(frozen=True)
class GgufModel:
    # What follows the colon in owner/repo:TAG.
    tag: str
    # Its paths in the repository: one, or the parts of a split file in order.
    files: tuple[str, ...]

    @property
    def all_parts(self) -> list[str]:
        """Its paths, with those of any parts that are missing."""
        return part_names(self.files[0])

    def is_named(self, tag: str) -> bool:
        return tag.lower() in (self.tag.lower(), _long_tag(self.files[0]).lower())


def gguf_models(paths: Iterable[str]) -> list[GgufModel]:
    """Return the models among a repository's files, each tagged with its type.

    Of several with one type, the shortest file name gets that tag, and the others their whole name.
    """
    parts: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(paths):
        first = PART.sub(r"-00001\1", path)
        if first.lower().endswith(".gguf") and not NO_MODEL.search(_file_name(first)):
            parts[first].append(path)
    models: dict[str, GgufModel] = {}
    for first in sorted(parts, key=lambda path: (len(_file_name(path)), len(path), path)):
        types = TYPE.findall(first)
        tag = types[-1].upper() if types else _long_tag(first)
        if tag in models:
            tag = _long_tag(first)
        models[tag] = GgufModel(tag, tuple(parts[first]))
    return list(models.values())


def part_names(path: str) -> list[str]:
    """Return all parts of a split file, given any one of them, or else the file alone."""
    match = PART.search(path)
    count = int(match[1][len("-of-") :]) if match else 0
    return [PART.sub(rf"-{part:05}\1", path) for part in range(1, count + 1)] or [path]


def usual_tag(tags: Collection[str]) -> str | None:
    """Return the type that a repository's name alone stands for."""
    choices = tags if len(tags) == 1 else _USUAL_TAGS
    return next((tag for tag in choices if tag in tags), None)


def usual_model(models: Collection[GgufModel]) -> GgufModel | None:
    return model_named(usual_tag([model.tag for model in models]) or "", models)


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
