"""Loaded models that the tests of one run share."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import einloom as el
from tests.support.checkpoints import SMOL, write_checkpoint


@cache
def tiny_folder():
    folder = Path(tempfile.mkdtemp(prefix="einloom-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_checkpoint(folder)


@cache
def tiny_model():
    return el.models.load(tiny_folder())


@cache
def smol_model():
    return el.models.load(SMOL)
