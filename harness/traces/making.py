"""Making a trace: seeded arrival times, filled with drawn lengths or texts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice, repeat, takewhile
from pathlib import Path
from random import Random
from statistics import fmean

from harness.scheduling.request import NS_PER_MS, NS_PER_S, Arrival
from harness.system.errors import InputError, suggest
from harness.traces.corpus import Corpus, read_corpus
from harness.traces.lengths import Lengths, parse_lengths, parse_shares
from harness.traces.options import Recipe
from harness.traces.trace import MAX_REQUESTS, MAX_TIME_NS, Trace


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
    recipe: Recipe, contents: Lengths | Texts, seed: int = 0, name: str = "generated"
) -> Trace:
    """Generate a trace, which ends with its `requests` or its `duration_s`, whichever is first."""
    origin, sizes, outputs = {"arrivals": str(recipe)}, None, None
    if recipe.call_size:
        sizes = parse_lengths(recipe.call_size, "--call-size", least=1)
        origin["call_size"] = str(sizes)
    if recipe.output_lengths:
        outputs = parse_lengths(recipe.output_lengths, "--output-lengths")
        origin["output_lengths"] = str(outputs)
    most = recipe.requests or (MAX_REQUESTS if recipe.duration_s else 500)
    end_ns = recipe.duration_s * NS_PER_S if recipe.duration_s else MAX_TIME_NS
    timed = takewhile(lambda pair: pair[0] < end_ns, _times_and_calls(recipe, sizes, seed))
    deadline_ns = None if recipe.deadline_ms is None else round(recipe.deadline_ms * NS_PER_MS)
    rng = random_stream(seed, "outputs")
    bare = tuple(
        Arrival(
            str(number),
            time_ns,
            deadline_ns=deadline_ns,
            output_tokens=outputs.draw(rng) if outputs else None,
            call=call,
        )
        for number, (time_ns, call) in enumerate(islice(timed, most), 1)
    )
    if not recipe.duration_s and len(bare) < most:
        raise InputError("the trace would last over ten years. Raise --rate, or lower --requests.")
    return fill(Trace(name, bare, origin, recipe.utilisation), contents, seed)


def _times_and_calls(
    recipe: Recipe, sizes: Lengths | None, seed: int
) -> Iterator[tuple[int, str | None]]:
    """Each request's time and call. Calls follow the pattern, and the rate counts requests."""
    if sizes is None:
        yield from zip(times_ns(recipe, seed), repeat(None))
        return
    sample, rng = random_stream(0, "mean size"), random_stream(seed, "calls")
    calls = replace(recipe, rate=recipe.rate / fmean(sizes.draw(sample) for _ in range(50_000)))
    for number, time_ns in enumerate(times_ns(calls, seed), 1):
        yield from repeat((time_ns, f"c{number}"), sizes.draw(rng))


def times_ns(recipe: Recipe, seed: int) -> Iterator[int]:
    """Yield arrival times from zero, without end."""
    gap_ns, rng = NS_PER_S / recipe.rate, random_stream(seed, "arrivals")
    if recipe.arrivals == "constant":
        return (round(index * gap_ns) for index in count())
    if recipe.arrivals == "burst":
        return (
            round(first * gap_ns + member * recipe.burst_spacing_ms * NS_PER_MS)
            for first in count(step=recipe.burst_size)
            for member in range(recipe.burst_size)
        )
    shape = 1.0 if recipe.arrivals == "poisson" else recipe.cv**-2
    gaps_ns = (round(rng.gammavariate(shape, gap_ns / shape)) for _ in count())
    return accumulate(gaps_ns, initial=0)
