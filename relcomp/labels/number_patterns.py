"""The regular expressions for numbers in text. They are valid in both `re` and RE2."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from relcomp.labels.column_ops import is_full_match, match_pattern, may_contain_character, to_mask

# A number in any locale, possibly malformed. It tells numeric cells from text.
LOOSE_MANTISSA_PATTERN = r"[\d.,'\s]*\d"
LOOSE_NUMBER_PATTERN = re.compile(rf"[-+]?{LOOSE_MANTISSA_PATTERN}([eE][-+]?\d+)?%?")
CANONICAL_INTEGER_PATTERN = r"(0|-?[1-9]\d*)"  # as `str(int)` writes it
_COMMA_GROUPED_PATTERN = r"-?[1-9]\d{0,2}(,\d{3})?|0"
_GROUPED_INTEGER_PATTERN = r"[-+]?([1-9]\d{0,2}([ '.]\d{3})*|\d+)"


def build_number_pattern(
    decimal_mark: str = ".",
    *,
    group_separator: str | None = None,
    max_exponent_digits: int | None = None,
) -> str:
    """Return the unanchored pattern of a signed decimal number with an optional exponent.

    `group_separator` is the pattern that may separate groups of digits, as in 1,234 or 1,23,456.
    """
    integer, mark = r"\d+", f"[{decimal_mark}]"
    if group_separator:
        integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group_separator}\d{{2,3}})*{group_separator}\d{{3}})"
    exponent = rf"[eE][-+]?\d{{1,{max_exponent_digits or ''}}}"
    return rf"[-+]?(?:{integer}(?:{mark}\d*)?|{mark}\d+)(?:{exponent})?"


NUMBER_PATTERN = build_number_pattern()


def are_canonical_integers(text: pa.Array) -> bool:
    """Return whether every cell is an integer as `str(int)` writes it."""
    if not is_full_match(text[:1], CANONICAL_INTEGER_PATTERN):
        return False
    # The pattern is several times slower than these tests, which accept all positive integers.
    needs_pattern = pc.or_(pc.invert(pc.ascii_is_decimal(text)), pc.starts_with(text, "0"))
    return is_full_match(text.filter(needs_pattern), CANONICAL_INTEGER_PATTERN)


def is_plain_decimal(text: pa.Array) -> bool:
    """Return whether every cell is a decimal as programs write it, with one decimal mark."""
    integer = r"-?(0|[1-9]\d*)"
    if is_full_match(text, rf"{integer}(\.\d+)?([eE][-+]\d\d?)?"):
        return True
    has_commas = is_full_match(text, rf"{integer}(,\d+)?")
    return has_commas and not is_full_match(text, _COMMA_GROUPED_PATTERN)


def has_ambiguous_points(text: pa.Array, delimiter: str | None = None) -> bool:
    """Return whether the points in these numbers may separate thousands, as in 1.500.

    A comma as the file's `delimiter` is evidence that they do not. It is None for loaded labels.
    """
    if not (may_contain_character(text, ".") and is_full_match(text, _GROUPED_INTEGER_PATTERN)):
        return False
    if not to_mask(pc.match_substring(text, ".")).any():  # A null cell may retain its bytes.
        return False
    # A writer that formats twelve as 12 does not format one and a half as 1.500.
    patterns = r"\.\d\d0$", r"^-?[1-9]\d*$"
    return delimiter != "," or all(match_pattern(text, pattern).any() for pattern in patterns)
