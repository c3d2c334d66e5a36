"""Money as whole numbers, so that every sum is exact.

The unit is a pico: 10^-12 of the operator's currency. A price is for a million tokens and has at
most six decimals, so one token always costs a whole number of picos.
"""

from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

PICOS = 10**12  # in one unit of the currency
PRICE_DECIMALS = 6
_PICOS_PER_MICRO = 10**6


@lru_cache(4096)
def picos_of(amount: Decimal) -> int:
    """Returns an amount of at most 12 decimals in picos."""
    return int(Fraction(amount) * PICOS)


def money_text(picos: int) -> str:
    """Writes picos as a plain decimal number. `money_text(1_500_000_000_000)` is "1.5"."""
    whole, rest = divmod(abs(picos), PICOS)
    return f"{'-' * (picos < 0)}{whole}.{rest:012}".rstrip("0").removesuffix(".")


def split(picos: int) -> tuple[int, int]:
    """Returns an amount as micros and picos, for two columns. One would overflow at 9 million."""
    return divmod(picos, _PICOS_PER_MICRO)


def joined(micros: int, picos: int) -> int:
    """Undoes `split`, also for the sums of its two parts."""
    return micros * _PICOS_PER_MICRO + picos
