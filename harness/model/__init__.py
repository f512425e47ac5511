"""The pinned encoder: manifest, download, tokenizer, graphs and cost model."""

import os

# ONNX Runtime's own builds report to their maker by default, which would also put an uploader
# beside a measurement. The switch must be set before any module here loads the library.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
