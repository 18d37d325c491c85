"""Finds the mmproj files that may belong to a GGUF model, by their names alone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from backends.weights.gguf_names import PART, TYPE, gguf_models

# As the value of `mmproj`, this asks for no projector.
NONE = "none"
_WITHOUT_MEANING = re.compile(r"mmproj|(?<![a-z])model(?![a-z])|[\W_]")
# The first two are as exact as the weights that were published, at half the size of the third.
_TYPES_BY_PREFERENCE = ("F16", "BF16", "F32", "Q8_0")


@dataclass(frozen=True)
class ProjectorFiles:
    """The files that may have a model's vision tower, the likeliest first."""

    paths: tuple[Path, ...] = ()
    # Whether the user has named the one file, which must then fit.
    is_named: bool = False


def is_projector(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    return "mmproj" in name and name.endswith(".gguf") and not name.startswith(".")


def projector_name(model_name: str) -> str:
    """Return the file name for the projector that is written beside a model."""
    return f"mmproj-{model_name.removesuffix('.gguf')}.gguf"


def projectors_beside(model: Path) -> tuple[Path, ...]:
    paths: list[str] = []
    for folder in _folders_near(PurePosixPath(model)):
        with suppress(OSError):
            files = Path(folder).glob("*.[gG][gG][uU][fF]")
            paths += [path.as_posix() for path in files if path.is_file()]
    return tuple(map(Path, projectors_for(model.as_posix(), paths)))


def projectors_for(model: str, paths: Iterable[str]) -> list[str]:
    """Choose among some files those that may be a model's projector, the likeliest first.

    They are those whose name, less its type, starts the model's: mmproj-F16.gguf suits any model.
    Failing that, they are those that no other model has such a claim to.
    """
    place = PurePosixPath(model)
    folders = _folders_near(place)
    near = [path for path in paths if PurePosixPath(path).parent in folders]
    projectors = list(filter(is_projector, near))
    chosen = [path for path in projectors if _is_named_for(model, path)]
    if projectors and not chosen:
        others = [other.files[0] for other in gguf_models(near)]
        chosen = [path for path in projectors if not any(_is_named_for(o, path) for o in others)]

    def rank(path: str) -> tuple[int, bool, int, int, str]:
        projector = PurePosixPath(path)
        is_twin = projector.name == projector_name(place.name)
        distance = folders.index(projector.parent)
        return distance, not is_twin, -len(_stem(path)), _type_rank(projector.name), path

    return sorted(chosen, key=rank)


def are_rivals(model: Path, projector: Path, other: Path) -> bool:
    """Tell whether two projectors are different models', and no name says which is this one's."""
    if projector == model or not is_projector(projector.name):
        return False
    return not _is_named_for(model.name, projector.name) and _stem(projector.name) != _stem(
        other.name
    )


def _folders_near(model: PurePosixPath) -> list[PurePosixPath]:
    """Return the model's folder. If that is named for a type such as Q8_0, its parent follows."""
    folder = model.parent
    return [folder, folder.parent] if TYPE.search(folder.name) else [folder]


def _is_named_for(model: str, projector: str) -> bool:
    return _stem(model).startswith(_stem(projector))


def _stem(path: str) -> str:
    """Return the letters and digits of a file's name that tell which model it is of."""
    name = PurePosixPath(PART.sub("", path)).name.lower().removesuffix(".gguf")
    return _WITHOUT_MEANING.sub("", TYPE.sub("", name))


def _type_rank(name: str) -> int:
    types = [kind.upper() for kind in TYPE.findall(name)]
    ranks = (rank for rank, kind in enumerate(_TYPES_BY_PREFERENCE) if kind in types)
    return next(ranks, len(_TYPES_BY_PREFERENCE))
