import subprocess
import sys


def test_help_loads_no_heavy_library():
    code = "import sys, harness.cli.app as app; app.build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "onnxruntime", "scipy", "plotly", "aiohttp", "huggingface_hub"}
