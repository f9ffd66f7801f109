"""The manual's pages and their code blocks. docs/testing.md says what each kind of fence means."""

import re
import textwrap

from tests.support.programs import CHECKOUT

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

PAGES = [
    str(path.relative_to(CHECKOUT))
    for pattern in ("README.md", "docs/*.md", "model_repository/README.md")
    for path in sorted(CHECKOUT.glob(pattern))
]


def blocks(page, *languages):
    """The page's (language, code) pairs, in order, with continued lines joined."""
    found = _FENCE.findall((CHECKOUT / page).read_text(encoding="utf-8"))
    return [(kind, textwrap.dedent(code).replace("\\\n", " ")) for kind, code in found if kind in languages]


def prose(path):
    return _FENCE.sub("", path.read_text(encoding="utf-8"))
