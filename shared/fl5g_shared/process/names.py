"""Names that an operator gives to stations and clients. They become file names."""

from typing import Annotated

import msgspec

from fl5g_shared.errors import ConfigError

Word = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")]


def checked_name(name: str) -> str:
    try:
        msgspec.convert(name, Word)
    except msgspec.ValidationError:
        raise ConfigError(
            f"{name!r} is not a name: use up to 64 letters, digits, dots, dashes and underscores"
        ) from None
    return name
