"""A tokenizer.json of each kind, with steps that the classes of Transformers would not choose."""

import json
import string

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from einloom._formats.checkpoint import Checkpoint
from tests.support import tokenizers


def byte_level():
    tokenizer = tokenizers.byte_level()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.model.ignore_merges = True
    tokenizer.add_tokens([AddedToken("<third>", lstrip=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return tokenizer


def sentence_piece():
    tokenizer = tokenizers.sentence_piece()
    tokenizer.enable_padding(pad_token="<pad>")
    return tokenizer


def word_piece():
    special, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], string.ascii_letters + "ïéοδσς你好"
    pieces = [*special, *letters, *(f"##{letter}" for letter in letters), "the", "The", "cat", *".,?!'<>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=200))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer


def unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*special, *"▁.,?'你好", *string.ascii_letters, "▁the", "he", "▁a", "aa", "aaa", "你好"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - len(piece) / 4) for piece in pieces], unk_id=3))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    return tokenizer


KINDS = {make.__name__: make for make in (byte_level, sentence_piece, word_piece, unigram)}


def checkpoint_of(folder, kind, family, files):
    documents = {"config.json": {"model_type": family}, "tokenizer.json": json.loads(KINDS[kind]().to_str())} | files
    contents = {name: json.dumps(document).encode() for name, document in documents.items()}
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return Checkpoint(str(folder), folder, contents)
