"""Reads options that can be given for each of several models. Bad ones raise ValueError."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

Kind = TypeVar("Kind", bound=BaseModel)

_NEVER_SHARED = ("--model-name", "--revision")


class ModelList:
    """The models, in the order of their --model, and the words by which an option means one."""

    def __init__(self, sources: Sequence[str], given_names: Sequence[str]) -> None:
        self.sources = self.names = list(sources)
        names = self.spread("--model-name", given_names)
        self.names = [name or source for name, source in zip(names, sources, strict=True)]
        for name in self.names:
            if self.names.count(name) > 1:
                raise ValueError(
                    f"two models would be served as {name!r}; give each its own --model-name"
                )

    def find(self, word: str) -> list[int]:
        """A served name means one model. Failing that, a --model means all that have it."""
        if word in self.names:
            return [self.names.index(word)]
        return [i for i, source in enumerate(self.sources) if source == word]

    def split(self, text: str, separator: str) -> tuple[list[int], str]:
        """Returns the models that `text` starts by naming, if any, and the rest of it.

        A folder's name may hold the separator, so the longest word that fits is the one meant.
        """
        words = [w for w in (*self.names, *self.sources) if text.startswith(w + separator)]
        if not words:
            return [], text
        word = max(words, key=len)
        return self.find(word), text.removeprefix(word + separator)

    def unknown(self, flag: str, word: str) -> ValueError:
        return ValueError(f"{flag}: {word!r} is not one of the models ({', '.join(self.names)})")

    def spread(self, flag: str, values: Sequence[str]) -> list[str]:
        """Returns each model's value, which is empty if it has none."""
        count, bare = len(self.sources), []
        named: dict[int, str] = {}
        for value in values:
            models, rest = ([], value) if value in self.sources else self.split(value, "=")
            if models:
                named |= dict.fromkeys(models, rest)
            elif count > 1 and "=" in value and value not in self.sources:
                raise self.unknown(flag, value.partition("=")[0])
            else:
                bare.append(value)
        if count == 1:
            bare = bare[-1:]  # As with any other flag, the last wins.
        elif len(bare) == 1 and bare[0] and not named and flag in _NEVER_SHARED:
            raise ValueError(
                f"{flag} {bare[0]} could mean any of the {count} models; write MODEL={bare[0]}"
            )
        if len(bare) not in (0, 1, count):
            raise ValueError(
                f"{flag} is given {len(bare)} times for {count} models; "
                "give it once for each --model, or as MODEL=VALUE"
            )
        in_order = bare if len(bare) == count else (bare or [""]) * count
        return [named.get(i, value) for i, value in enumerate(in_order)]

    def read(self, kind: type[Kind], options: Mapping[str, Sequence[str]]) -> list[Kind]:
        """Makes one `kind` for each model, from repeated options that are named as its fields."""
        values = {field: self.spread(flag_of(field), options[field]) for field in kind.model_fields}
        result = []
        for i, name in enumerate(self.names):
            try:
                result.append(kind(**{field: each[i] for field, each in values.items() if each[i]}))
            except ValidationError as error:
                detail = error.errors()[0]
                whose = f" for {name}" if len(self.names) > 1 else ""
                flag = flag_of(str(detail["loc"][0]))
                raise ValueError(f"{flag}{whose}: {problem_of(detail)}") from None
        return result


def problem_of(detail: ErrorDetails) -> str:
    """Pydantic's words for a bad value, fit to follow a flag. They do not quote it."""
    return detail["msg"].removeprefix("Value error, ").replace("Input should", "must")


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")
