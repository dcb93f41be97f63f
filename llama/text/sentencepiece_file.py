"""Turns a SentencePiece `tokenizer.model` into the tokenizer that transformers would make of it.

SentencePiece's own encoder will not do: it knows nothing of the special tokens in a chat template.
"""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.files import read_bytes

SPACE = "▁"  # how a piece spells a space
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # kinds of piece
_UNIGRAM, _BPE = 1, 2  # kinds of model


class SentencePieceFile:
    """The pieces and settings in a `tokenizer.model`."""

    def __init__(self, path: Path) -> None:
        # Imported here, since most models have a tokenizer.json and need neither.
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2

        self._proto: Any = sentencepiece_model_pb2.ModelProto()
        problem = f"{path} is damaged, or no SentencePiece model. Fetch it again, or the tokenizer.json."
        try:
            self._proto.ParseFromString(read_bytes(path))
        except DecodeError as error:
            raise CheckpointError(problem) from error
        if not (self._proto.pieces and self._proto.HasField("normalizer_spec")):  # the file's last part
            raise CheckpointError(problem)
        if self._proto.trainer_spec.model_type not in (_UNIGRAM, _BPE):
            raise CheckpointError(f"{path} is neither a BPE nor a unigram model. Use a tokenizer.json.")
        self._ids: dict[str, int] = {each.piece: i for i, each in enumerate(self._proto.pieces)}

    def named_tokens(self) -> dict[str, str]:
        spec = self._proto.trainer_spec
        names = [name for name in ("unk", "bos", "eos") if getattr(spec, f"{name}_id") >= 0]
        return {f"{name}_token": getattr(spec, f"{name}_piece") for name in names}

    def vocabulary_only(self) -> Tokenizer:
        """What LlamaTokenizer takes from the file: the pieces, with their ids as the order of merging."""
        pairs = [pair for piece in self._ids for pair in _halves(piece, self._ids)]
        pairs.sort(key=lambda pair: (self._ids[pair[0] + pair[1]], len(pair[0])))
        tokenizer = Tokenizer(models.BPE(self._ids, pairs, fuse_unk=True, byte_fallback=True))
        tokenizer.add_tokens(self._whole(_CONTROL) + self._whole(_USER_DEFINED))
        return tokenizer

    def as_trained(self, *, is_legacy: bool) -> Tokenizer:
        """With the file's own settings. A legacy tokenizer also puts a space after each special token."""
        spec = self._proto.normalizer_spec
        tokenizer = Tokenizer(self._model())

        cleaning: list[Any] = []
        if spec.precompiled_charsmap:
            cleaning.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            cleaning.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
        if spec.escape_whitespaces:
            cleaning.append(normalizers.Replace(" ", SPACE))
        splitting: list[Any] = []
        if spec.add_dummy_prefix:
            if is_legacy:  # Metaspace adds no space before a space, and SentencePiece does
                cleaning.append(normalizers.Replace(Regex(rf"\A{SPACE}"), 2 * SPACE))
            splitting.append(pre_tokenizers.Metaspace(SPACE, "always" if is_legacy else "first", split=False))
        if symbols := sorted(self._pieces(_USER_DEFINED), key=len, reverse=True):
            splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))

        tokenizer.normalizer = normalizers.Sequence(cleaning)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
        tokenizer.decoder = pieces_to_text(has_prefix=spec.add_dummy_prefix)
        tokenizer.add_tokens(self._whole(_CONTROL))
        return tokenizer

    def _model(self) -> Any:
        spec = self._proto.trainer_spec
        if spec.model_type == _UNIGRAM:
            scored = [(each.piece, each.score) for each in self._proto.pieces]
            return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
        scores = self._pieces(_NORMAL)
        best_first = sorted(scores, key=lambda piece: -scores[piece])
        return models.BPE(
            self._ids,
            [pair for piece in best_first for pair in _halves(piece, scores)],
            unk_token=spec.unk_piece,
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=bool(self._pieces(_USER_DEFINED)),  # no merges lead to those
        )

    def _pieces(self, kind: int) -> dict[str, float]:
        return {each.piece: each.score for each in self._proto.pieces if each.type == kind}

    def _whole(self, kind: int) -> list[AddedToken]:
        """These pieces as tokens that are cut out of a text before anything else is done to it."""
        return [AddedToken(piece, normalized=False, special=kind == _CONTROL) for piece in self._pieces(kind)]


def pieces_to_text(*, has_prefix: bool) -> Any:
    """The decoder. With `has_prefix`, it takes away the space that encoding put before the text."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def _halves(piece: str, known: dict[str, Any]) -> list[tuple[str, str]]:
    """The file lists no merges. Any two pieces that spell a third are one."""
    cuts = [(piece[:i], piece[i:]) for i in range(1, len(piece))]
    return [(left, right) for left, right in cuts if left in known and right in known]
