"""Small GGUF files, whole or split, and what a file holds, both by the gguf package."""

import gguf
from gguf import GGUFValueType as Kind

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


def metadata_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if key[:5] != "GGUF."}


def typed_metadata_of(path, prefix):
    """Each value's types and bytes."""
    fields = gguf.GGUFReader(path).fields
    return {key: b"".join(map(bytes, field.parts)) for key, field in fields.items() if key.startswith(prefix)}


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def tensors_of(path):
    """Each one's type, shape and bytes."""
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes()) for tensor in tensors}


def tensor_in(path, name):
    return next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)


def rewritten(source, path, keys=None, tensors=None):
    """A copy with other keys, and with other tensors, which are arrays or from `tensor_in`. None removes either."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    own = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    for key, value in (own | (keys or {})).items():
        if value is not None:
            is_count = type(value) is int
            writer.add_key_value(key, value, Kind.UINT32 if is_count else Kind.get_type(value))
    for name, content in ({tensor.name: tensor for tensor in reader.tensors} | (tensors or {})).items():
        if isinstance(content, gguf.ReaderTensor):
            writer.add_tensor(name, content.data, None, content.tensor_type)
        elif content is not None:
            writer.add_tensor(name, content)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
