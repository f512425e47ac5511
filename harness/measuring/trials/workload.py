"""From a trace to what a trial plays. Each step adds one thing:

- `Trace`: the user's requests, with texts or lengths.
- `TokenisedTrace`: those as one model reads them. `admit` makes it, once for all loads.
- `Workload`: that at one load, under some conditions. `stage` makes it, with two views that hold no
  text: the `Timetable` that the loop plays, and the `Scenario` that a result stores.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.measuring.records.result import Role, Scenario
from harness.model.manifest import Manifest
from harness.model.tokenizer import Tokenizer, Tokens
from harness.scheduling.replay import Timetable, offered
from harness.scheduling.request import NS_PER_MS, OVERLONG, Arrival, bulk_places
from harness.scheduling.trial import Conditions
from harness.system.bulk import without_collector
from harness.system.errors import InputError
from harness.traces.trace import Trace

UNHURRIED_DRAIN_MS = 600_000
_CHUNK = 1024
_LONGEST_REPLAY_NS = 2**61


@dataclass(frozen=True)
class TokenisedTrace:
    """What the manifest makes of each of a trace's requests."""

    trace: Trace
    max_length: int
    always_packed: bool
    lengths: list[int]
    rows: list[bytes]
    """As an engine takes them: empty for a refused request, and one that is only simulated."""
    refusals: dict[int, str]
    truncated: int
    digest: str
    doubt: str | None = None
    """A warning, if the tokenizer cannot read much of the texts."""

    @property
    def admitted_lengths(self) -> list[int]:
        return [n for index, n in enumerate(self.lengths) if index not in self.refusals]


@dataclass(frozen=True)
class Workload:
    tokenised: TokenisedTrace
    scenario: Scenario
    timetable: Timetable
    conditions: Conditions


def text_of(arrival: Arrival, index: int, tokenizer: Tokenizer, max_length: int) -> str:
    """A request's own text, or one made to its length; an overlong one is just overlong."""
    if arrival.text is not None:
        return arrival.text
    return tokenizer.text_of_length(min(arrival.tokens or 0, max_length + 1), index)


def admit(
    trace: Trace,
    manifest: Manifest,
    tokenizer: Tokenizer,
    *,
    make_texts: bool,
    row_of: Callable[[Tokens], bytes] | None = None,
    prompt_names: Sequence[str | None] | None = None,
) -> TokenisedTrace:
    """Without `make_texts`, a request that gives only its length gets no row.

    Without an engine's `row_of`, a row is int32 token IDs. The digest is of those in any case.
    `prompt_names` has one for each request.
    """
    limit, requests = manifest.max_length, trace.requests
    lengths = [arrival.tokens or 0 for arrival in requests]
    rows, own_rows = [b""] * len(requests), [b""] * len(requests)
    refusals: dict[int, str] = {}
    truncated = 0
    to_tokenise = []
    for index, arrival in enumerate(requests):
        if arrival.text is None and lengths[index] < tokenizer.min_length:
            raise InputError(
                f"trace {trace.name}: request {arrival.id} has {lengths[index]} tokens, and "
                f"the empty text has {tokenizer.min_length}. Lengths include special tokens and "
                "prefix: raise it, or map the lengths with `trace import`."
            )
        if arrival.text is None and lengths[index] > limit and manifest.overlong == "reject":
            refusals[index] = OVERLONG
        elif arrival.text is not None or make_texts:
            to_tokenise.append(index)
        elif lengths[index] > limit:
            lengths[index] = limit
            truncated += 1
    for start in range(0, len(to_tokenise), _CHUNK):
        chunk = to_tokenise[start : start + _CHUNK]
        texts = [text_of(requests[index], index, tokenizer, limit) for index in chunk]
        if prompt_names:
            named = zip(texts, chunk, strict=True)
            encoded = [tokenizer.encode([text], prompt_names[index])[0] for text, index in named]
        else:
            encoded = tokenizer.encode(texts)
        for index, tokens in zip(chunk, encoded, strict=True):
            lengths[index], rows[index] = tokens.length, tokens.ids.tobytes()
            truncated += tokens.truncated
            if tokens.refusal is not None:
                refusals[index] = tokens.refusal
            else:
                own_rows[index] = row_of(tokens) if row_of else rows[index]
    digest = hashlib.sha256()
    for length, row in zip(lengths, rows, strict=True):
        digest.update(length.to_bytes(8) + row)
    sample = to_tokenise[:: len(to_tokenise) // _CHUNK + 1]
    doubt = tokenizer.unknown_warning(np.frombuffer(rows[index], np.int32) for index in sample)
    packed = manifest.graph == "packed"
    return TokenisedTrace(
        trace, limit, packed, lengths, own_rows, refusals, truncated, digest.hexdigest(), doubt
    )


@without_collector()
def stage(
    tokenised: TokenisedTrace,
    conditions: Conditions,
    *,
    name: str | None = None,
    role: Role = "load",
    load: float = 1.0,
    utilisation: float | None = None,
    arrival_ns: Sequence[int] | None = None,
    policies: list[int] | None = None,
) -> Workload:
    """Time starts at the first arrival. `load` divides the gaps, and leaves deadlines alone."""
    trace = tokenised.trace
    given = arrival_ns or trace.arrival_ns
    if (given[-1] - given[0]) / load > _LONGEST_REPLAY_NS:
        raise InputError(f"--load {load:g} stretches trace {trace.name} over decades. Raise it.")
    as_given = load == 1 and not given[0]  # A long trace's times are then held only once.
    times = list(given) if as_given else [round((time_ns - given[0]) / load) for time_ns in given]
    default_ns = (
        None if conditions.deadline_ms is None else round(conditions.deadline_ms * NS_PER_MS)
    )
    requests, cancellations = offered(trace.requests, tokenised.lengths, times, default_ns)
    named: dict[str, list[int]] = {}
    for index, arrival in enumerate(trace.requests):
        if arrival.call:
            named.setdefault(arrival.call, []).append(index)
    scenario = Scenario(
        name=name or trace.name,
        role=role,
        trace=trace.name,
        trace_digest=trace.digest,
        inputs_digest=tokenised.digest,
        origin=trace.origin,
        load=load,
        utilisation=utilisation,
        truncated=tokenised.truncated,
        id=[request.id for request in requests],
        class_name=[request.class_name for request in requests],
        length=tokenised.lengths,
        arrival_ns=times,
        policies=policies,
        bulk=bulk_places(requests),
        calls=named,
        doubt=tokenised.doubt,
    )
    timetable = Timetable(
        requests, tokenised.max_length, tokenised.refusals, cancellations, tokenised.always_packed
    )
    return Workload(tokenised, scenario, timetable, conditions)


def undisturbed(conditions: Conditions) -> Conditions:
    """The same workers, with no queue limit, deadline or fault."""
    return Conditions(
        workers=conditions.workers, threads=conditions.threads, drain_ms=UNHURRIED_DRAIN_MS
    )
