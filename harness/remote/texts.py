"""Texts and lengths for a server whose tokenizer we do not have. A word counts as a token."""

import hashlib

from harness.core.request import NOT_TEXT
from harness.execution.workload import TokenisedTrace
from harness.model.manifest import MAX_LENGTH_LIMIT
from harness.model.synthetic import Words, compose
from harness.workloads.trace import Arrival, Trace

SPECIAL_TOKENS = 2
_COMMON = """air animal art bank bed bird blue boat book box bread bridge car child city cloud coast
cold dog door dream earth engine eye farm field fire fish floor food forest friend game garden glass
gold green hand heart hill horse house ice iron island king lake law letter light machine map market
milk money moon morning music night ocean oil paper park plant rain red river road rock room salt
sand school sea ship snow song star stone storm street summer sun table tea train tree village voice
wall war water wheel wind window winter wood"""
_WORDS = Words(tuple(_COMMON.split()), SPECIAL_TOKENS)
"""So common that most tokenizers keep each as one token."""


def plain_text(tokens: int, salt: int) -> str:
    return compose(_WORDS, min(tokens, MAX_LENGTH_LIMIT), salt)


def plain_text_of(arrival: Arrival, index: int) -> str:
    return plain_text(arrival.tokens or 0, index) if arrival.text is None else arrival.text


def admit_unseen(trace: Trace) -> TokenisedTrace:
    """Only the server can refuse a text for its length. A row is a text's digest."""
    lengths, rows, refusals = [], [], {}
    for index, arrival in enumerate(trace.requests):
        text = plain_text_of(arrival, index)
        lengths.append(len(text.split()) + SPECIAL_TOKENS)
        try:
            rows.append(hashlib.sha256(text.encode()).digest())
        except UnicodeEncodeError:
            rows.append(b"")
            lengths[index], refusals[index] = 0, NOT_TEXT
    digest = hashlib.sha256(b"".join(rows)).hexdigest()
    return TokenisedTrace(trace, max(lengths), False, lengths, rows, refusals, 0, digest)
