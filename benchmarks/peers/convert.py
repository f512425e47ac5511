"""Adds CTranslate2's and OpenVINO's own files to a model's folder.

It runs in the peers' environment. The folder is the one argument.
Standard input holds the texts that calibrate static int8, as JSON.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path


def for_ctranslate2(folder):
    """In float32. CTranslate2 rounds the weights to int8 itself when it loads them."""
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(folder)).convert(str(folder / "ctranslate2"), force=True)


def for_openvino(folder, texts):
    """From PyTorch, and quantised with NNCF's settings for transformers, as Optimum Intel does."""
    import nncf
    import openvino as ov
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def inputs(batch, kind):
        return dict(tokenizer(batch, padding=True, truncation=True, return_tensors=kind))

    original = AutoModel.from_pretrained(folder, add_pooling_layer=False).eval()
    model = ov.convert_model(original, example_input=inputs(texts[:2], "pt"))
    ov.save_model(model, folder / "openvino/float32.xml", compress_to_fp16=False)
    samples = nncf.Dataset([inputs([text], "np") for text in texts])
    model = nncf.quantize(
        model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(texts)
    )
    ov.save_model(model, folder / "openvino/int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    if find_spec("openvino_telemetry"):
        sys.exit("OpenVINO would report its use. Uninstall openvino-telemetry first.")
    for_ctranslate2(Path(sys.argv[1]))
    for_openvino(Path(sys.argv[1]), json.load(sys.stdin))
