from tests.training.conftest import data, tied_folder  # noqa: F401
