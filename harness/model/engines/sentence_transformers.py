"""The model as sentence-transformers runs it on PyTorch, whatever its architecture.

The library tokenises, pads, runs and pools. The manifest chooses the prompt, limit and pooling.
"""

import os
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from harness.core.batch import Layout
from harness.core.errors import InputError, MachineError, missing_extra
from harness.model.engines.engine import Engine
from harness.model.model import Model
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokens, lowercase_first

TRUST = "BATCH_BUDGET_TRUST_REMOTE_CODE"
"""No manifest or result can ask for this, since they are shared."""
_EXPORTED_FROM = {
    "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    )
}
"""By its digest, the weights behind the built-in manifest's ONNX file."""
_POOLING = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
_BETWEEN = b"\xff"  # No UTF-8 has it.


class SentenceTransformers(Engine[tuple[str, str]]):
    """An input is a text and its prompt."""

    name = "sentence-transformers"
    packages = ("sentence-transformers", "transformers", "torch")
    takes_texts = True

    def __init__(self, model: Model, threads: int) -> None:
        if not find_spec("sentence_transformers"):
            raise missing_extra(f"engine {self.name}", self.name)
        if (manifest := model.manifest).dtype != "float32":
            raise InputError(
                f"engine {self.name} runs float32, and manifest {manifest.name} pins an ONNX file "
                f"in {manifest.dtype}. Pin the model's own repository."
            )
        super().__init__(model, threads)

    @property
    def applies_manifest(self) -> bool:
        return True

    @property
    def foreign(self) -> bool:
        return True

    def row(self, tokens: Tokens) -> bytes:
        # The library cuts between tokens, which no text can show. So it cuts wherever it can.
        manifest = self.model.manifest
        spares_prompt = tokens.cut_side == "left" and tokens.prompt and not manifest.truncate_prompt
        as_usual = (tokens.length, tokens.cut_side) == (
            manifest.max_length,
            manifest.truncation_side,
        )
        text = tokens.text if as_usual and not spares_prompt else tokens.kept_text()
        return text.encode() + _BETWEEN + tokens.prompt.encode()

    def input(self, row: bytes) -> tuple[str, str]:
        text, _, prompt = row.partition(_BETWEEN)
        return text.decode(errors="ignore"), prompt.decode(errors="ignore")

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        _ = self._loaded

    def run(self, inputs: list[tuple[str, str]], layout: Layout) -> Floats:
        vectors: dict[int, Floats] = {}
        for prompt in {prompt for _, prompt in inputs}:  # A call of the library has one.
            texts = {at: text for at, (text, own) in enumerate(inputs) if own == prompt}
            found = self._loaded.encode(
                [*texts.values()], prompt=prompt, batch_size=len(texts), show_progress_bar=False
            )
            vectors.update(zip(texts, found, strict=True))
        return self.model.pooler.finish(np.array([vectors[at] for at in range(len(inputs))]))

    @cached_property
    def _loaded(self) -> Any:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        import_module("torch").set_num_threads(self.threads)
        import_module("transformers.utils.logging").disable_progress_bar()
        manifest, loaded = self.model.manifest, self._open()
        loaded.max_seq_length, loaded.truncate_dim = manifest.max_length, None
        loaded.tokenizer.truncation_side = manifest.truncation_side
        if manifest.lowercase:
            lowercase_first(loaded.tokenizer.backend_tokenizer)
        if manifest.pooling != "none":  # Or else its own modules do what the export's graph does.
            modules = import_module("sentence_transformers.sentence_transformer.modules")
            size, mode = loaded[0].get_embedding_dimension(), _POOLING[manifest.pooling]
            while len(loaded) > 1:
                del loaded[len(loaded) - 1]
            loaded.append(modules.Pooling(size, mode, manifest.include_prompt))
        return loaded

    def _open(self) -> Any:
        pinned = self.model.manifest.model
        place, revision = _EXPORTED_FROM.get(pinned.sha256, (pinned.repository, pinned.revision))
        place = place or str((self.model.files.config or self.model.files.tokenizer).parent)
        make = partial(
            import_module("sentence_transformers").SentenceTransformer,
            place,
            revision=revision,
            device="cpu",
            trust_remote_code=os.environ.get(TRUST) == "1",
        )
        settings = {"dtype": "float32", "use_safetensors": True}
        with suppress(Exception):  # Only what is missing costs the network.
            return make(model_kwargs=dict(settings), local_files_only=True)
        try:
            return make(model_kwargs=dict(settings))
        except Exception as error:  # The libraries share no narrower base class.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{place} runs code of its own. Read that code, and if you trust it, "
                    f"set {TRUST}=1."
                ) from None
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise MachineError(
                f"engine {self.name} cannot load {place}: {cause}. It needs the model's "
                "safetensors: for an ONNX export, name the original repository in --manifest."
            ) from None
