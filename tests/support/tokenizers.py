"""Small tokenizers of the kinds that checkpoints have."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2


def byte_level():
    """As GPT-2's: a token is a run of bytes, and nothing is added to a text."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "ä"), ("ł", "å")]
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def sentence_piece():
    """As Llama 2's: a word carries its leading space, unknown characters become bytes, and BOS starts a text."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehnost", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def word_piece():
    """As BERT's: a text is framed by two special tokens. The presets are ones that must not be followed."""
    letters = "abcdefghijklmnopqrstuvwxyzABC"
    pieces = [*SPECIAL_TOKENS, *letters, *(f"##{letter}" for letter in letters), "the", "loom", ".", ":"]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    framing = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=framing)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.enable_truncation(9)
    tokenizer.enable_padding(length=9)
    return tokenizer
