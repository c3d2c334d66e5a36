"""The form of --database-url."""

from typing import Annotated

from pydantic import AfterValidator

# What hosting services and other programs call them.
_SCHEMES = {
    "sqlite": "sqlite",
    "postgres": "postgresql",
    "postgresql": "postgresql",
    "postgresql+psycopg": "postgresql",
    "postgresql+psycopg2": "postgresql",
    "postgresql+asyncpg": "postgresql",
}


def _check(url: str) -> str:
    scheme, found, rest = url.strip().partition("://")  # A Secret often ends in a newline.
    if not found or scheme.lower() not in _SCHEMES:
        raise ValueError("must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE")
    return f"{_SCHEMES[scheme.lower()]}://{rest}"


DatabaseUrl = Annotated[str, AfterValidator(_check)]
