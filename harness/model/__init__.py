"""A `Model`, the engines that run it, and what its batches cost."""

import os

# ONNX Runtime's own builds report to their maker by default, which would also put an uploader
# beside a measurement. The switch must be set before any module here loads the library.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
