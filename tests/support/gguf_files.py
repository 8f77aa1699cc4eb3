"""What a GGUF file holds, according to the gguf package."""

import gguf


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
