"""A result in GitHub's Markdown, for a pull request: the verdict first, and the detail folded."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from harness.report.page import Block, Grid, Page, Place, Sentence
from harness.report.text import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "&#96;"}
_TOKEN = re.compile(r"(?P<word>(?:[\w.+:/@#=-]|,(?=\w))+)|.")
_LIVE = re.compile(r"://|www\.|(?<![a-z\d])@\w|@.*\.\w|#\d|:[\w+-]+:", re.IGNORECASE)
"""What GitHub turns into a link, a mention or an emoji, even when it is escaped."""
_MARKUP = re.compile(r"[\\*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d*)([-+.)])")


def markdown(page: Page[Any]) -> str:
    provenance = [
        [topic, "; ".join(f"{name} = {value}" for name, value in facts)]
        for topic, facts in page.provenance.items()
    ]
    parts = [
        f"## {_escape(page.title)}",
        *opening(page),
        *_blocks(page.at(Place.WARNINGS) + page.at(Place.FIGURES)),
        *_folded("Every check, with its evidence", page.at(Place.GATES)),
        *_folded("The slowest requests", page.at(Place.SLOWEST)),
        *_folded("More advice", page.at(Place.ADVICE)),
        *_folded("Provenance", [Grid("", ("topic", "as recorded"), provenance, left=2)]),
        "To repeat it:",
        _fenced("console", [page.command]),
    ]
    return "\n\n".join(parts) + "\n"


def opening(page: Page[Any]) -> Iterator[str]:
    """Make the paragraphs of the verdict and the summary."""
    if isinstance(page.verdict, str):
        yield f"**{_escape(page.verdict)}**"
    else:
        for label, text, is_command in page.verdict.labelled():
            told = "\n" + _fenced("console", [text]) if is_command else f" {_escape(text)}"
            yield f"**{label}:**{told}"
    yield from _blocks(page.at(Place.VERDICT))
    yield _paragraph(f"{page.basis.capitalize()} · {page.subtitle}")
    yield from _blocks(page.at(Place.SUMMARY))


def _fenced(language: str, lines: Sequence[str]) -> str:
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _escape(text: str) -> str:
    def spell(token: re.Match[str]) -> str:
        if token["word"] and _LIVE.search(token[0]):
            # A sentence's own punctuation stays outside, so that a copied URL works.
            word = token[0][:-1] if "://" in token[0] and token[0][-1] in ".:" else token[0]
            return f"`{word}`{token[0][len(word) :]}"
        return _ENTITIES.get(token[0]) or _MARKUP.sub(r"\\\g<0>", token[0])

    return _TOKEN.sub(spell, printable(text).strip())


def _paragraph(text: str) -> str:
    return _LIST_MARK.sub(r"\1\\\2", _escape(text))


def _folded(title: str, blocks: Sequence[Block]) -> list[str]:
    parts = list(_blocks(blocks))
    return [f"<details><summary>{title}</summary>", *parts, "</details>"] if parts else []


def _blocks(blocks: Iterable[Block]) -> Iterable[str]:
    for block in blocks:
        if isinstance(block, Sentence) and block.tone == "listing":
            yield _fenced("python", block.text.splitlines())
        elif isinstance(block, Sentence):
            opening = {"warning": "> ", "failure": "> ", "heading": "### "}.get(block.tone, "")
            yield opening + _paragraph(str(block))
        elif block.rows:
            if block.title:
                yield f"**{_escape(block.title)}**"
            sides = [":--" if n < block.left else "--:" for n in range(len(block.headers))]
            head, *rows = (map(_escape, row) for row in (block.headers, *block.rows))
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in (head, sides, *rows))
