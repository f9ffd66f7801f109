"""Lets plots show names as they are written, in any script for which the machine has a font."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from rich.cells import cell_len, set_cell_size

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, printable

_OWN_FONT = "DejaVu Sans"


def open_font(file: Path) -> FT2Font:
    try:
        return FT2Font(str(file))
    except (OSError, RuntimeError) as error:
        raise BoxwrightError(f"cannot use {file} as a TrueType or OpenType font: {error}") from error


def shortened(name: str, columns: int = 24) -> str:
    """The name on one line of at most `columns`. A Chinese character takes two."""
    name = printable(" ".join(name.split())).encode(errors="replace").decode()
    return name if cell_len(name) <= columns else set_cell_size(name, columns - 1).rstrip() + "…"


@contextmanager
def lettering(texts: Iterable[str], font: Path | None) -> Iterator[set[str]]:
    """Sets matplotlib up with fonts for `texts`, and gives the characters that no font has."""
    characters = {each for each in "".join(texts) if unicodedata.category(each)[0] not in "CZ"}
    missing, families = _lacking(FT2Font(font_manager.findfont(_OWN_FONT)), characters), [_OWN_FONT]
    for file in _font_files(font) if missing else ():
        # A broken or bitmap font among the system's is no reason to stop.
        with suppress(OSError, RuntimeError):
            face = FT2Font(file)
            if face.scalable and (rest := _lacking(face, missing)) != missing:
                font_manager.fontManager.addfont(file)
                missing, families = rest, [*families, face.family_name]
        if not missing:
            break
    if missing:
        some = "".join(sorted(missing))[:20]
        log.print(f"warning: no font has {some}, so the plots add ids to such names; pass --font FILE")
    # With math on, two $ in a name would make a formula of it.
    style = {"font.family": families, "font.size": 9, "text.parse_math": False, "text.usetex": False}
    # Only matplotlib 3.11, which needs Python 3.11, types these keys.
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield missing


def _font_files(font: Path | None) -> list[str]:
    def plain_faces_first(file: str) -> tuple[bool, str]:
        return any(word in Path(file).name for word in ("Bold", "Italic", "Oblique", "Serif")), file

    return [*([str(font)] if font else []), *sorted(font_manager.findSystemFonts(), key=plain_faces_first)]


def _lacking(face: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if not face.get_char_index(ord(character))}
