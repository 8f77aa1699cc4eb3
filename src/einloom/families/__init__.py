"""What a family of models is written with, whether it is built in or a user's own."""

from einloom._formats.config import Settings
from einloom.families._family import DecoderFamily, EncoderFamily, ImageFamily
from einloom.families._module import Module
from einloom.families._registered import register
from einloom.families._rope import read_rope

__all__ = ["DecoderFamily", "EncoderFamily", "ImageFamily", "Module", "Settings", "read_rope", "register"]
