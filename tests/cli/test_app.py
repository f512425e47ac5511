import subprocess
import sys


def test_help_leads_with_the_three_first_jobs(cli):
    shown = cli("--help").out
    places = [
        shown.index(word)
        for word in ("Start here", "  reproduce ", "  run ", "  verify ", "  trace ")
    ]
    assert places == sorted(places)


def test_help_loads_no_heavy_library():
    code = "import sys, harness.cli.app as app; app.build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "onnxruntime", "scipy", "plotly", "aiohttp", "huggingface_hub"}


def test_a_usage_error_reads_like_any_other(cli):
    ran = cli("run", "--repeat", "3")
    assert ran.status == 2
    assert ran.err.startswith("error: No such option")
    assert ran.err.endswith("See `batch-budget run --help`.\n")


def test_help_shows_long_flags_whole(cli):
    assert "--max-num-batched-tokens N" in cli("generation", "simulate", "--help").out
