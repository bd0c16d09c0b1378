"""Failures that a user can act on."""


class Fl5gError(Exception):
    """Its message names the cause and, where there is one, the fix. Commands print it without a traceback."""


class InputError(Fl5gError):
    """A file or message cannot be read as flow records."""


class ConfigError(Fl5gError):
    """A setting or flag is wrong."""


class StateError(Fl5gError):
    """A state directory, or something stored in it, cannot be used."""


class ModelError(Fl5gError):
    """A model is damaged, or is not one that this release can use."""


class MissingExtraError(Fl5gError, ImportError):
    """The `train` extra is needed, and is not installed."""


class FormatError(StateError):
    """Something stored is intact, but in a form that this release cannot read. It must be left as it is."""
