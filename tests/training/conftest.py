import json

import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def data(tmp_path):
    """Eleven records of unequal length, so that batches are padded and an epoch ends in a short one."""
    records = [{"prompt": f"{n} squared is", "completion": f" {n * n}" + "!" * n} for n in range(11)]
    path = tmp_path / "train.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="session")
def tied_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)
