"""Small GGUF files, whole or split, as the gguf package writes them."""

import gguf

from benchmarks.gguf_export import export
from tests.support.models import tiny_folder


def tiny_gguf(path, kind="F32", finish=lambda writer: None):
    path.parent.mkdir(parents=True, exist_ok=True)
    return export(tiny_folder(), path, kind, finish=finish)


def split_gguf(path, tensors_each=8, kind="F32", first_is_empty=False, finish=lambda writer: None):
    """The paths of the parts. The tiny model has about twenty tensors."""

    def split(writer):
        finish(writer)
        tensors = list(writer.tensors[0].items())
        parts = [dict(tensors[start : start + tensors_each]) for start in range(0, len(tensors), tensors_each)]
        writer.tensors = [{}] * first_is_empty + parts

    tiny_gguf(path, kind, split)
    return sorted(path.parent.glob(f"{path.stem}-*-of-*.gguf"))


def entry_fields(path, name):
    """Where the header has a tensor's rank, extents, type and offset, each as a writable array."""
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
    return dict(zip(("rank", "extents", "type", "offset"), tensor.field.parts[2:]))
