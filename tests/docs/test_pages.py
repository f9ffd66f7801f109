import ast
import itertools
import re
import shlex

import pytest

from tests.docs.pages import PAGES, blocks, prose
from tests.support.commands import parse_command
from tests.support.programs import CHECKOUT


def boxwright_calls(code):
    for line in re.findall(
        r"(?:^|&&|\||\$\()\s*(?:\w+=\S+ )*(?:\S*/bin/)?boxwright (.*)", code, re.MULTILINE
    ):
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        yield list(itertools.takewhile(lambda word: word.strip("()<>|&;") or not word, words))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_code_that_is_not_run_is_at_least_well_formed(page):
    for _, code in blocks(page, "sh"):
        for arguments in boxwright_calls(code):
            if "--help" not in arguments:
                parse_command(arguments)
    for _, code in blocks(page, "py"):
        compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_a_misspelt_flag_would_be_noticed():
    good, bad = boxwright_calls("boxwright doctor > report\nX=1 .venv/bin/boxwright serve --prot 1  # why\n")
    assert (good, bad) == (["doctor"], ["serve", "--prot", "1"])
    with pytest.raises(Exception, match="--prot"):
        parse_command(bad)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = CHECKOUT / page
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(path)):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_readme_lists_every_page():
    readme = prose(CHECKOUT / "README.md")
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page}" not in readme] == []
