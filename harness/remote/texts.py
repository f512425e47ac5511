"""Texts and lengths for a server whose tokenizer we do not have. A word counts as a token."""

import hashlib

from harness.core.request import NOT_TEXT
from harness.execution.workload import TokenisedTrace
from harness.model.manifest import MAX_LENGTH_LIMIT
from harness.targets.texts import SPECIAL_TOKENS, plain_text
from harness.workloads.trace import Arrival, Trace


def plain_text_of(arrival: Arrival, index: int) -> str:
    tokens = min(arrival.tokens or 0, MAX_LENGTH_LIMIT)
    return plain_text(tokens, index) if arrival.text is None else arrival.text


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
