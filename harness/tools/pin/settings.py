"""A manifest's settings, from what a model's files say of length, prompts, pooling and padding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers
from msgspec import Struct, field, to_builtins

from harness.model.manifest import MAX_LENGTH_LIMIT, AddedToken
from harness.model.tokenizer import read_tokenizer
from harness.system.errors import InputError
from harness.tools.pin.source import MODEL_FILE, Pipeline, Unsupported

# These count positions from the padding ID plus one, as fairseq did.
_OFFSET_FAMILIES = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")
_POOLING_OF = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}
_SCORING_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")
_USUAL_MAX_LENGTH = 512
# For these, transformers splits a text at whitespace, whether or not tokenizer.json does.
_SPLITTING = {"xlm-roberta": "XLMRobertaTokenizer", "camembert": "CamembertTokenizer"}
_ROTARY_FAMILIES = ("modernbert", "qwen3")
# Keys of tokenizer_config.json with which transformers overrides a part of tokenizer.json.
_OVERRIDES = {
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    """The file or flag that gave the value or, for an assumed one, what to check."""
    assumed: bool = False


class _Config(Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    is_causal: bool | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    rope_theta: Any = None
    rope_parameters: Any = None
    rotary_emb_base: Any = None
    name_or_path: str = field(name="_name_or_path", default="")


class _Token(Struct):
    content: str
    id: int = 0


class _TokenizerFile(Struct):
    added_tokens: list[_Token] = []
    truncation: dict[str, Any] | None = None
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None


class _TokenizerConfig(Struct):
    pad_token: str | _Token | None = None
    model_max_length: float | None = None  # "No limit" is written as 1e30.
    truncation_side: str | None = None
    tokenizer_class: str | None = None
    chat_template: Any = None


class ModelSettings:
    """Reads each setting from a model's files.

    `own` has the weights. `stated` has sentence-transformers' files, and is often the same.
    """

    def __init__(self, own: Pipeline, stated: Pipeline, tokenizer_file: str) -> None:
        self._own, self._stated, self._tokenizer_file = own, stated, tokenizer_file
        self._config = _config(own)

    def prefix(self) -> Setting:
        model = self._stated.model
        if (name := model.default_prompt_name) is not None:
            if name not in model.prompts:
                raise InputError(
                    f"{MODEL_FILE} of {self._stated.source.name} has the default_prompt_name "
                    f"{name}, and no such prompt. Restore the model's own file, or give --prefix."
                )
            return Setting(model.prompts[name] or "", MODEL_FILE)
        if offered := [prompt for prompt in self.prompts().value.values() if prompt]:
            choices = " or ".join(f'"{prompt}"' for prompt in dict.fromkeys(offered))
            remedy = "choose one with --prompt-name"
            return Setting("", f"the model mentions {choices}; {remedy}", True)
        return Setting("", "none is declared")

    def prompts(self) -> Setting:
        if any((saved := self._stated.model.prompts).values()):
            return Setting({name: prompt or "" for name, prompt in saved.items()}, MODEL_FILE)
        # The E5 and Nomic families state theirs in prose alone.
        pattern = r"""["'`]((?:search_)?(?:query|passage|document)): """
        names = re.findall(pattern, self._stated.source.text("README.md"))
        return Setting({name: f"{name}: " for name in names}, "README.md")

    def max_length(self) -> Setting:
        file, transformer = self._stated.transformer
        if transformer.max_length:
            return Setting(transformer.max_length, file)
        # sentence-transformers falls back on these two as well, and newer versions save only these.
        limits = {
            "tokenizer_config.json": _tokenizer_config(self._stated).model_max_length,
            "config.json": self.position_limit(),
        }
        known = [(int(n), file) for file, n in limits.items() if n and n <= MAX_LENGTH_LIMIT]
        if not known:
            return Setting(_USUAL_MAX_LENGTH, "no file states a limit; give --max-length", True)
        length, file = min(known)
        if self._stated.has("Pooling"):
            return Setting(length, file)
        return Setting(length, "the architecture's limit, and a model's own may be lower", True)

    def truncation_side(self) -> Setting:
        file, transformer = self._stated.transformer
        sides = {
            file: transformer.processor_kwargs and transformer.processor_kwargs.truncation_side,
            "tokenizer_config.json": _tokenizer_config(self._stated).truncation_side,
            self._tokenizer_file: (self._tokenizer.truncation or {}).get("direction"),
        }
        stated = (Setting(str(side).lower(), file) for file, side in sides.items() if side)
        return next(stated, Setting("right", "the default"))

    def pooling(self) -> Setting:
        if not self._stated.has("Pooling"):
            heads = self._config.architectures or [""]
            is_decoder = heads[0].endswith("ForCausalLM") and self._config.is_causal is not False
            remedy = "no file states it; give --pooling or --settings-from"
            return Setting("last" if is_decoder else "mean", remedy, True)
        file, mode, _ = self._stated.pooling
        if mode not in _POOLING_OF:
            raise Unsupported(self._stated.source, f"pools by {mode} ({file})")
        return Setting(_POOLING_OF[mode], file)

    def normalize(self) -> Setting:
        if "modules.json" not in self._stated.source.files:
            return Setting(True, "no file states it; give --normalize or --no-normalize", True)
        return Setting(self._stated.has("Normalize"), "modules.json")

    def unusual(self, graph_pools: bool) -> dict[str, Setting]:
        """The settings that most models leave alone, where this one does not."""
        found, (file, transformer) = {}, self._stated.transformer
        if transformer.do_lower_case:
            found["lowercase"] = Setting(True, file)
        kind = _tokenizer_config(self._own).tokenizer_class
        kind = kind or _SPLITTING.get(self._config.model_type, "")
        splits = "WhitespaceSplit" in str(self._tokenizer.pre_tokenizer)
        if kind.removesuffix("Fast") in _SPLITTING.values() and not splits:
            found["split_whitespace"] = Setting(True, f"transformers' {kind}")
        if added := self._added_tokens():
            found["added_tokens"] = Setting(to_builtins(added), "tokenizer_config.json")
        if (side := self.truncation_side()).value == "left":
            found["truncate_prompt"] = Setting(True, side.origin)
        if self._stated.has("Pooling") and not self._stated.pooling[2] and not graph_pools:
            found["include_prompt"] = Setting(False, self._stated.pooling[0])
        if self._stated.model.truncate_dim is not None:
            found["truncate_dim"] = Setting(self._stated.model.truncate_dim, MODEL_FILE)
        return found

    def _added_tokens(self) -> list[AddedToken]:
        """List the tokens that transformers keeps whole, and that tokenizer.json would split."""
        source, file = self._own.source, self._own.transformer_file("tokenizer_config.json")
        config = source.read(file, dict[str, Any]) or {}
        numbered = source.convert(file, config.get("added_tokens_decoder") or {}, dict[str, Any])
        if not numbered:  # Older models name them in a file of their own.
            older = self._own.transformer_file("special_tokens_map.json")
            config |= source.read(older, dict[str, Any]) or {}
        named = [value for key, value in config.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = config.get(key) or ()
            named += more.values() if isinstance(more, dict) else more
        listed = {token.content for token in self._tokenizer.added_tokens}
        found: dict[str, AddedToken] = {}
        # New tokens get the next free IDs, so their order counts.
        in_order = [numbered[key] for key in sorted(numbered, key=lambda key: (len(key), key))]
        for entry in (*in_order, *named):
            given = entry if isinstance(entry, dict) else {"content": entry}
            if isinstance(content := given.get("content"), str) and content not in {"", *listed}:
                keys = {key: given[key] for key in AddedToken.__struct_fields__ if key in given}
                if entry in in_order or self._vocabulary.token_to_id(content) is not None:
                    found.setdefault(content, source.convert(file, keys, AddedToken))
        return list(found.values())

    def pad_id(self) -> Setting:
        """Find the padding ID, the tokenizer's first: multilingual MiniLM's config is wrong."""
        named = _tokenizer_config(self._own).pad_token
        content = named.content if isinstance(named, _Token) else named
        for token in self._tokenizer.added_tokens:
            if token.content == content:
                return Setting(token.id, self._tokenizer_file)
        if self._config.pad_token_id is not None:
            return Setting(self._config.pad_token_id, "config.json")
        return Setting(0, "none is declared, and padding is masked")

    def position_offset(self) -> Setting:
        config = self._config
        padding = 1 if config.pad_token_id is None else config.pad_token_id
        offset = padding + 1 if config.model_type in _OFFSET_FAMILIES else 0
        return Setting(offset, f"model type {config.model_type or 'unknown'}")

    def position_limit(self) -> int | None:
        positions = self._config.max_position_embeddings or self._config.n_positions
        return positions - self.position_offset().value if positions else None

    @property
    def is_rotary(self) -> bool:
        """Whether it has no table of positions, so that `position_limit` is only a default."""
        config = self._config
        named = config.rope_theta or config.rope_parameters or config.rotary_emb_base
        return bool(named) or config.model_type in _ROTARY_FAMILIES

    @property
    def wraps_in_chat(self) -> bool:
        """Whether sentence-transformers would wrap each text in the model's chat template."""
        files = self._stated.source.files
        template = _tokenizer_config(self._stated).chat_template or "chat_template.jinja" in files
        return bool(template) and "modules.json" not in files

    def assumptions(self, graph_pools: bool) -> Iterator[str]:
        """Where the model's files may ask for other vectors than the manifest gives."""
        yield from self._stated.assumptions()
        if self.wraps_in_chat:
            yield "texts go in without the chat template, which sentence-transformers applies"
        if graph_pools and self._stated.has("Pooling") and not self._stated.pooling[2]:
            yield "the graph may pool the prompt too, although include_prompt is false"
        file = self._own.transformer_file("tokenizer_config.json")
        config = self._own.source.read(file, dict[str, Any]) or {}
        adds_tokens = "Processing" in str(self._tokenizer.post_processor)
        differing = ["split_special_tokens"]
        differing += [] if adds_tokens else ["add_bos_token", "add_eos_token"]
        differing = [key for key in differing if config.get(key)]
        for key, (name, kind, own_key) in _OVERRIDES.items():
            part = getattr(self._tokenizer, name) or {}
            if part.get("type") == kind and config.get(key) not in (None, part.get(own_key)):
                differing.append(key)
        for key in differing:
            yield f"{self._tokenizer_file} is right, where {key} in {file} says otherwise"

    @cached_property
    def _vocabulary(self) -> tokenizers.Tokenizer:
        return read_tokenizer(self._own.source.path(self._tokenizer_file))

    @cached_property
    def _tokenizer(self) -> _TokenizerFile:
        found: _TokenizerFile = self._own.source.read(self._tokenizer_file, _TokenizerFile)
        return found


def named_origin(own: Pipeline) -> str | None:
    """The model from which an export says that it was made."""
    return own.source.base_model or _config(own).name_or_path or None


def refuse_other_tasks(own: Pipeline) -> None:
    """Refuse a reranker or a classifier, whose states were never trained to be compared."""
    source = own.source
    heads = [name for name in _config(own).architectures or () if name.endswith(_SCORING_HEADS)]
    if own.model.model_type != "SentenceTransformer":
        sign = f"{MODEL_FILE} calls it a {own.model.model_type}"
    elif heads and not own.has("Pooling"):
        sign = f"config.json calls it a {heads[0]}"
    elif source.task == "text-ranking" and not own.has("Pooling"):
        sign = f"its card's pipeline_tag is {source.task}"
    else:
        return
    raise InputError(
        f"{source.name} is not an embedding model: {sign}. A reranker or a classifier gives "
        "scores, and not one dense vector for each text, so vectors pooled from it would not "
        "be fit to compare. Choose an embedding model, such as intfloat/e5-small-v2."
    )


def _config(pipeline: Pipeline) -> _Config:
    return pipeline.source.read(pipeline.transformer_file("config.json"), _Config) or _Config()


def _tokenizer_config(pipeline: Pipeline) -> _TokenizerConfig:
    file = pipeline.transformer_file("tokenizer_config.json")
    return pipeline.source.read(file, _TokenizerConfig) or _TokenizerConfig()
