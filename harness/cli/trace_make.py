"""`trace make`: a seeded, synthetic workload."""

from typing import Annotated, Literal

from typer import Option

from harness.cli.options import traces as shared
from harness.cli.options.flags import panel
from harness.cli.output import Force, Json
from harness.core.errors import InputError

_times = panel("Arrivals")


def command(
    out: shared.Out,
    arrivals: Annotated[
        Literal["poisson", "gamma", "constant", "burst"],
        _times("The pattern of the arrival times."),
    ] = "poisson",
    rate: Annotated[float, _times("Requests a second, on average.")] = 20,
    requests: Annotated[
        int | None, _times("End after this many; 500 if there is no --duration-s.")
    ] = None,
    duration_s: Annotated[float | None, _times("End after this many seconds.")] = None,
    cv: Annotated[
        float | None, _times("Gamma's burstiness: 2 unless given; Poisson's is 1.")
    ] = None,
    burst_size: Annotated[int | None, _times("Requests in a burst: 8 unless given.")] = None,
    burst_spacing_ms: Annotated[
        float | None, _times("The gap within a burst: 1 unless given.")
    ] = None,
    call_size: Annotated[
        str | None,
        _times(
            "Texts in each call, which arrive together: 32, or a distribution written like "
            "--lengths, such as mixed:1=0.9,64=0.1."
        ),
    ] = None,
    utilisation: Annotated[
        float | None,
        _times("Have each run scale the times so that the baseline is this busy, as in 0.9."),
    ] = None,
    lengths: Annotated[
        str | None,
        shared.contents(
            "fixed:32, lognormal:median=40,sigma=0.8,max=256, histogram:FILE, or "
            "mixed:8-24=0.8,80-220=0.2 (the default)."
        ),
    ] = None,
    texts: shared.TextsPaths = None,
    texts_column: shared.TextsColumn = None,
    encoding: shared.Encoding = None,
    mix: shared.Mix = None,
    skip_overlong: shared.SkipOverlong = False,
    output_lengths: Annotated[
        str | None,
        shared.contents("Tokens to generate, for generation simulate; written like --lengths."),
    ] = None,
    deadline_ms: Annotated[float | None, Option(help="Give each request this deadline.")] = None,
    seed: shared.Seed = 0,
    manifest: shared.ManifestName = "minilm",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Generate a trace from an arrival pattern, and lengths or real texts."""
    from harness.workloads.generate import Arrivals
    from harness.workloads.lengths import DEFAULT_LENGTHS, parse_lengths
    from harness.workloads.making import make_trace
    from harness.workloads.trace import Trace

    if cv is not None and arrivals != "gamma":
        raise InputError(f"--cv does not apply to {arrivals} arrivals. Add --arrivals gamma.")
    if (burst_size, burst_spacing_ms) != (None, None) and arrivals != "burst":
        raise InputError(f"{arrivals} arrivals have no bursts to size. Add --arrivals burst.")
    if encoding and not texts:
        raise InputError("--encoding is that of the files of --texts. Add --texts.")

    def build(ruler: shared.Ruler) -> Trace:
        corpus = shared.chosen_texts(
            texts, texts_column, encoding, mix, skip_overlong, lengths, ruler
        )
        return make_trace(
            Arrivals(
                arrivals,
                rate,
                Arrivals.cv if cv is None else cv,
                Arrivals.burst_size if burst_size is None else burst_size,
                Arrivals.burst_spacing_ms if burst_spacing_ms is None else burst_spacing_ms,
            ),
            corpus or parse_lengths(lengths or DEFAULT_LENGTHS),
            requests=500 if requests is None and duration_s is None else requests,
            duration_s=duration_s,
            seed=seed,
            call_sizes=parse_lengths(call_size, "--call-size", least=1) if call_size else None,
            output_lengths=(
                parse_lengths(output_lengths, "--output-lengths") if output_lengths else None
            ),
            deadline_ms=deadline_ms,
            utilisation=utilisation,
        )

    shared.save(build, out, manifest, force, as_json)
