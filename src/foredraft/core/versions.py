"""The format versions that stored things carry."""

from foredraft.core.errors import ForedraftError


def check_format_version(what: object, version: object, newest: int) -> None:
    """Refuse what a later release wrote. A version that is no integer is left to its schema."""
    if isinstance(version, int) and version > newest:
        raise ForedraftError(
            f"{what} has format version {version}, and this release reads up to {newest}; "
            "upgrade foredraft"
        )
