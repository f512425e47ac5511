"""Making a trace: seeded arrival times, filled with drawn lengths or texts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice, repeat, takewhile
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Literal

from harness.scheduling.request import NS_PER_MS, NS_PER_S, Arrival
from harness.system.checks import check_range
from harness.system.errors import InputError, suggest
from harness.traces.corpus import Corpus, read_corpus
from harness.traces.lengths import Lengths, parse_shares
from harness.traces.trace import MAX_REQUESTS, MAX_TIME_NS, Trace

Pattern = Literal["poisson", "gamma", "constant", "burst"]


@dataclass(frozen=True)
class Arrivals:
    pattern: Pattern
    rate: float
    """The mean number of requests a second."""
    cv: float = 2.0
    """For gamma: the gaps' standard deviation over their mean. Poisson's is 1."""
    burst_size: int = 8
    burst_spacing_ms: float = 1.0

    def __post_init__(self) -> None:
        check_range("--rate", self.rate, 1e-6, 1e9)
        check_range("--cv", self.cv, 0.01, 100)
        check_range("--burst-size", self.burst_size, 1, 1e7)
        check_range("--burst-spacing-ms", self.burst_spacing_ms, 0, 1e9)
        if self.pattern == "burst" and self.burst_spacing_ms * self.rate > 1000:
            raise InputError(
                f"at --rate {self.rate:g}, bursts with --burst-spacing-ms "
                f"{self.burst_spacing_ms:g} run into each other. Lower one of the two."
            )

    def times_ns(self, rng: Random) -> Iterator[int]:
        """Yield arrival times from zero, without end."""
        gap_ns = NS_PER_S / self.rate
        if self.pattern == "constant":
            return (round(index * gap_ns) for index in count())
        if self.pattern == "burst":
            return (
                round(first * gap_ns + member * self.burst_spacing_ms * NS_PER_MS)
                for first in count(step=self.burst_size)
                for member in range(self.burst_size)
            )
        shape = 1.0 if self.pattern == "poisson" else self.cv**-2
        gaps_ns = (round(rng.gammavariate(shape, gap_ns / shape)) for _ in count())
        return accumulate(gaps_ns, initial=0)

    def __str__(self) -> str:
        details = {
            "gamma": f",cv={self.cv:g}",
            "burst": f",size={self.burst_size},spacing_ms={self.burst_spacing_ms:g}",
        }
        return f"{self.pattern}:rate={self.rate:g}{details.get(self.pattern, '')}"


def random_stream(seed: int, purpose: str) -> Random:
    """Make a generator for one purpose, so that other lengths leave the arrivals as they were."""
    return Random(f"{purpose} {seed}")


@dataclass(frozen=True)
class Texts:
    """A corpus to draw from. Within a class, no text repeats until all have been used."""

    corpus: Corpus
    shares: dict[str | None, float]
    skips_overlong: bool = False

    def draws(self, rng: Random) -> Iterator[tuple[str | None, str]]:
        """Yield classes and texts, without end."""
        names, weights = list(self.shares), list(self.shares.values())
        decks: Corpus = {name: [] for name in names}
        while True:
            (name,) = rng.choices(names, weights)
            if not decks[name]:
                decks[name] = rng.sample(self.corpus[name], len(self.corpus[name]))
            yield name, decks[name].pop()

    def __str__(self) -> str:
        digest = hashlib.sha256(ascii(self.corpus).encode()).hexdigest()[:16]
        total = sum(self.shares.values())
        mix = ",".join(f"{name}={share / total:.4g}" for name, share in self.shares.items() if name)
        parts = [f"drawn from {sum(map(len, self.corpus.values()))} texts", f"sha256 {digest}"]
        parts += [f"mix {mix}"] if mix else []
        return ", ".join(parts + (["overlong left out"] if self.skips_overlong else []))


def load_texts(
    paths: Path | Sequence[Path],
    mix: str | None = None,
    fits: Callable[[str], bool] | None = None,
    column: str | None = None,
    encoding: str | None = None,
) -> Texts:
    """Read corpora to draw from. Without a `mix` of classes, all texts are equally likely."""
    files = [paths] if isinstance(paths, Path | str) else paths
    source = " with ".join(map(str, files))
    corpus: Corpus = {}
    for file in files:
        found = read_corpus(file, column, encoding)
        for class_name, texts in found.items():
            corpus.setdefault(class_name, []).extend(texts)
        if mix and len(files) > 1 and list(found) == [None]:
            raise InputError(
                f"--mix draws nothing from {file}. Give it a column named class, or drop --mix."
            )
    try:
        shares = parse_shares(mix) if mix else {}
    except ValueError as error:
        raise InputError(f"--mix {mix}: {error}. Write it like question=0.8,passage=0.2.") from None
    for name in shares:
        if name not in corpus:
            classes = list(filter(None, corpus))
            remedy = suggest(name, classes) if classes else "Give the file a column named class."
            raise InputError(f"--mix: {source} has no texts of class {name}. {remedy}")
    if shares:
        corpus = {name: corpus[name] for name, share in shares.items() if share}
    if fits:
        corpus = {name: list(filter(fits, texts)) for name, texts in corpus.items()}
        if not (all if shares else any)(corpus.values()):
            raise InputError(
                f"--skip-overlong leaves no text of {source}, or none of a class in --mix. "
                "Use shorter texts, or a manifest with a higher max_length."
            )
    weights = {name: shares.get(name or "", len(texts)) for name, texts in corpus.items() if texts}
    return Texts(corpus, weights, fits is not None)


def fill(trace: Trace, contents: Lengths | Texts, seed: int) -> Trace:
    """Give the arrivals drawn lengths or texts. A corpus's classes replace the trace's."""
    rng = random_stream(seed, "contents")
    if isinstance(contents, Texts):
        requests = tuple(
            replace(request, text=text, tokens=None, class_name=name or request.class_name)
            for request, (name, text) in zip(trace.requests, contents.draws(rng), strict=False)
        )
    else:
        requests = tuple(
            replace(request, text=None, tokens=contents.draw(rng)) for request in trace.requests
        )
    origin = {key: rule for key, rule in trace.origin.items() if key not in ("texts", "lengths")}
    origin["texts" if isinstance(contents, Texts) else "lengths"] = str(contents)
    return replace(trace, requests=requests, origin=origin).noting("seed", str(seed))


def make_trace(
    arrivals: Arrivals,
    contents: Lengths | Texts,
    *,
    requests: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
    call_sizes: Lengths | None = None,
    output_lengths: Lengths | None = None,
    deadline_ms: float | None = None,
    utilisation: float | None = None,
    name: str = "generated",
) -> Trace:
    """Generate a trace, which ends after `requests` or at `duration_s`, whichever is first."""
    check_range("--requests", requests, 1, MAX_REQUESTS)
    check_range("--duration-s", duration_s, 1e-6, MAX_TIME_NS // NS_PER_S)
    check_range("--deadline-ms", deadline_ms, 0, 1e9)
    check_range("--utilisation", utilisation, 0.001, 100)
    if requests is None and (duration_s is None or duration_s * arrivals.rate > MAX_REQUESTS):
        raise InputError(
            f"a trace holds at most {MAX_REQUESTS:,} requests. Give --requests, or lower "
            "--duration-s or --rate."
        )
    end_ns = duration_s * NS_PER_S if duration_s else MAX_TIME_NS
    timed = takewhile(lambda pair: pair[0] < end_ns, _times_and_calls(arrivals, call_sizes, seed))
    deadline_ns = None if deadline_ms is None else round(deadline_ms * NS_PER_MS)
    outputs = random_stream(seed, "outputs")
    bare = tuple(
        Arrival(
            str(number),
            time_ns,
            deadline_ns=deadline_ns,
            output_tokens=output_lengths.draw(outputs) if output_lengths else None,
            call=call,
        )
        for number, (time_ns, call) in enumerate(islice(timed, requests or MAX_REQUESTS), 1)
    )
    if duration_s is None and len(bare) != requests:
        raise InputError("the trace would last over ten years. Raise --rate, or lower --requests.")
    origin = {"arrivals": str(arrivals)}
    if call_sizes:
        origin["call_size"] = str(call_sizes)
    if output_lengths:
        origin["output_lengths"] = str(output_lengths)
    return fill(Trace(name, bare, origin, utilisation), contents, seed)


def _times_and_calls(
    arrivals: Arrivals, sizes: Lengths | None, seed: int
) -> Iterator[tuple[int, str | None]]:
    """Each request's time and call. Calls follow the pattern, and the rate counts requests."""
    if sizes is None:
        yield from zip(arrivals.times_ns(random_stream(seed, "arrivals")), repeat(None))
        return
    sample, rng = random_stream(0, "mean size"), random_stream(seed, "calls")
    calls = replace(arrivals, rate=arrivals.rate / fmean(sizes.draw(sample) for _ in range(50_000)))
    for number, time_ns in enumerate(calls.times_ns(random_stream(seed, "arrivals")), 1):
        yield from repeat((time_ns, f"c{number}"), sizes.draw(rng))
