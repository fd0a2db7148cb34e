"""The release number, in a module that is free to import."""

__version__ = "0.1.0"
