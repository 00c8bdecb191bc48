"""Text into a model's inputs, by a tokenizer.json. What each input takes is read from the graph."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError, one_line
from pipeline.core.files import read_text
from pipeline.core.graph.model import Model
from pipeline.core.graph.operators import INDEX_KEEPING_OPS, RETYPING_OPS
from pipeline.core.graph.traversal import downstream, producer_chain
from pipeline.core.samples import Arrays
from pipeline.data import import_extra
from pipeline.data.model.inputs import fixed_size

USUAL_MAX_TOKENS = 512  # BERT's
MOST_TOKEN_TYPES = 16  # a chosen bound: BERT's table of segments has 2 rows, and one of positions hundreds
PADDING_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")
Role = Literal["ids", "mask", "types", "positions"]


@dataclass(frozen=True)
class TokenInput:
    """One input of a text model."""

    name: str
    role: Role
    dtype: str


@dataclass(frozen=True)
class Tokenizing:
    """The conversion of text to a feed. `definition` is the content of tokenizer.json."""

    definition: str
    inputs: tuple[TokenInput, ...]
    max_tokens: int
    fixed_length: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    @cached_property
    def tokenizer(self) -> Any:
        """The library's tokenizer, set to cut long text and to pad nothing."""
        tokenizer = _parse(self.definition, "The tokenizer")
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer

    @cached_property
    def padding_id(self) -> int:
        """The id of the padding token."""
        stated = (json.loads(self.definition).get("padding") or {}).get("pad_id")
        for candidate in (stated, *map(self.tokenizer.token_to_id, PADDING_TOKENS)):
            if candidate is not None:
                return int(candidate)
        return 0

    def feed(self, rows: Sequence[Sequence[str]]) -> tuple[Arrays, np.ndarray]:
        """Returns the inputs for these texts or pairs, padded to one length, and the mask of real tokens."""
        encodings = [self.tokenizer.encode(*texts) for texts in rows]
        lengths = np.array([len(each.ids) for each in encodings])
        length = self.max_tokens if self.fixed_length else max(lengths.max(), 1)
        real = np.arange(length) < lengths[:, None]
        ids, types = np.full(real.shape, self.padding_id), np.zeros(real.shape, int)
        for row, encoding in enumerate(encodings):
            ids[row, real[row]] = encoding.ids
            types[row, real[row]] = encoding.type_ids
        by_role = {"ids": ids, "mask": real, "types": types, "positions": np.arange(length) * real}
        return {each.name: by_role[each.role].astype(each.dtype) for each in self.inputs}, real

    def unknown_shares(self, texts: Sequence[str]) -> list[float]:
        """Returns the share of each text's letters, digits and symbols that no known token covers.

        Characters are counted, not tokens: one unknown token may stand for a sentence, and some tokenizers drop
        what they don't know.
        """
        tokenizer, model = _parse(self.definition, "The tokenizer"), json.loads(self.definition)["model"]
        tokenizer.no_padding()
        tokenizer.no_truncation()
        unknown = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        shares = []
        for text in texts:
            try:
                encoding = tokenizer.encode(text, add_special_tokens=False)
            except Exception as error:  # as when it has no token for unknown words
                raise InputError(
                    f"The tokenizer cannot encode {text[:40]!r}: {one_line(error)}. Give the model's own."
                ) from error
            known = np.zeros(len(text), bool)
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                known[start:end] = token != unknown
            counts = np.array([unicodedata.category(character)[0] in "LNS" for character in text], bool)
            shares.append(float((counts & ~known).sum() / max(counts.sum(), 1)))
        return shares


def tokenizing_for(model: Model, path: Path, max_tokens: int | None) -> Tokenizing:
    """Returns the tokenizing that suits the model's inputs, or raises InputError."""
    definition = read_text(path)
    tokenizer = _parse(definition, str(path))
    tables = {spec.name: _table_rows(model, spec.name) for spec in model.inputs}
    ids = max(tables, key=tables.__getitem__)
    roles = {name: _role(name == ids, rows) for name, rows in tables.items()}
    if (
        not tables[ids]
        or len(set(roles.values())) < len(roles)
        or any(len(spec.shape or ()) != 2 for spec in model.inputs)
    ):
        raise InputError(
            f"Text can feed token ids [batch, tokens], and beside them a mask, token types and positions. "
            f"{model.label} takes {list(tables)}. Give the data as .npz files."
        )
    if tokenizer.get_vocab_size(with_added_tokens=False) > tables[ids]:
        raise InputError(
            f"{path} has {tokenizer.get_vocab_size():,} tokens, but {model.label} has {tables[ids]:,}. "
            "Give the model's own tokenizer."
        )
    fixed = fixed_size((model.specs[ids].shape or (0, 0))[1])
    if fixed and max_tokens not in (None, fixed):
        raise InputError(f"--max-tokens is {max_tokens}, but {model.label} takes {fixed}. Drop it.")
    limit = fixed or max_tokens or (tokenizer.truncation or {}).get("max_length") or _most_positions(model)
    inputs = tuple(TokenInput(spec.name, roles[spec.name], str(spec.dtype)) for spec in model.inputs)
    return Tokenizing(definition, inputs, limit, fixed_length=bool(fixed))


def _parse(definition: str, subject: str) -> Any:
    tokenizers = import_extra("tokenizers", "text")
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises no class of its own
        raise InputError(f"{subject} is no tokenizer.json: {one_line(error)}. Give the model's own.") from error


def _embedding_rows(model: Model, node: NodeProto) -> int:
    """Returns the rows of the table that a Gather reads, or 0 if the node looks up no embedding."""
    if node.op_type != "Gather":
        return 0
    table = model.weights.get(producer_chain(model, node.input[0], RETYPING_OPS)[-1])
    return len(table) if table is not None and table.ndim == 2 else 0


def _table_rows(model: Model, tensor: str) -> int:
    """Returns the rows of the largest embedding table that the input's values index."""

    def keeps_indices(node: NodeProto) -> list[str]:
        return list(node.input) if node.op_type in INDEX_KEEPING_OPS else []

    indices = downstream(model.nodes, [tensor], edges=keeps_indices)
    rows = 0
    for node in model.nodes:
        if indices.intersection(node.input[1:2]):
            rows = max(rows, _embedding_rows(model, node))
    return rows


def _role(is_ids: bool, table_rows: int) -> Role:
    if is_ids:
        return "ids"
    if not table_rows:
        return "mask"
    return "types" if table_rows <= MOST_TOKEN_TYPES else "positions"


def _most_positions(model: Model) -> int:
    tables = [_embedding_rows(model, node) for node in model.nodes]
    sizes = sorted(rows for rows in tables if rows > MOST_TOKEN_TYPES)
    return min([USUAL_MAX_TOKENS, *sizes[:-1]])  # the largest table is the vocabulary's
