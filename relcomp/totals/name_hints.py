"""Score a label's name as evidence that it is a total, in bits.

The macros in sql/relcomp.sql have a shorter list of their own, because they do not check a total
against its parts.
"""

import re
from collections.abc import Iterable

import numpy as np

from relcomp.labels.column_ops import Weights

EXACT_NAME_BITS = 16.0  # "Total": a total unless its weights rule that out
QUALIFIED_NAME_BITS = 15.0  # "UK total"
AMBIGUOUS_NAME_BITS = 14.5  # "Spolu", which is also the name of a party
GENERIC_NAME_BITS = 14.0  # "All"
CODE_BITS = 6.0  # 999, or "All Saints"
SUBSET_BITS = 0.01  # "of which men", or EU27 beside its members: always counted twice
TOTAL_WORD_BITS = EXACT_NAME_BITS, AMBIGUOUS_NAME_BITS

_TOTAL_WORDS = (
    "total|totaal|totaux|gesamt|ergebnis|zusammen|ogółem|razem|yhteensä|celkem|spolu|összesen|i alt"
    "|ukupno|skupaj|kokku|kopā|iš viso|toplam|samtals|samtliga|jumlah|σύνολο|итого|всего|всього"
    "|усього|общо|合計|合计|总计|總計|総数|小計|男女計|합계|총계|المجموع|_t"
    "|both sexes|ambos sexos|ambos os sexos|begge kjønn|båda könen"
)
_ALL_PREFIXES = "all |alle |tous |toutes |todos |todas |tutti |tutte |все "
_SUBSET_PREFIXES = (
    "of which|o/w|darunter|dont|di cui|waarvan|de los cuales|w tym|z toho|varav|herav|heraf"
)
_STEMS = f"{_TOTAL_WORDS}|{_ALL_PREFIXES}|{_SUBSET_PREFIXES}".split("|")
TOTAL_WORD_PATTERN = rf"(?:grand|sub|ins|gesamt)?[ -]?(?:{_TOTAL_WORDS}|total[set])"
_TOTAL_PATTERN = (
    f"{TOTAL_WORD_PATTERN}"
    "|all (?:ages|areas|categories|groups|households|people|persons|races|regions|sexes)"
)
_NAME_PATTERN = re.compile(
    rf"((?:.*: )?(?:{_TOTAL_PATTERN})(?: stated| responses)?\s*(?:$|[-–:;,(*]))"
    rf"|((?:.*[\W_])?(?:{_TOTAL_PATTERN})(?:$|[\W\d_]))"
    rf"|((?:{_ALL_PREFIXES}).*(?:saints|santos|souls|hallows))|({_ALL_PREFIXES})"
    # The lookahead excludes answers such as "Dont know".
    rf"|(\W*(?:{_SUBSET_PREFIXES})[ :](?!kn|remember|recall|care|have|want|use|like|agree))"
)
# Names that suggest a total only if they are the whole label.
GENERIC_NAMES = (
    "all", "(all)", "alle", "tous", "todos", "ensemble", "overall", "both", "persons", "world",
    "sum", "suma", "summa", "summe", "tot", "計",
)  # fmt: skip
_UNION_PATTERN = re.compile(r"(eu|ea|eea)-?\d\d(_\d{4})?$|(european union|euro area|oecd)\b")
_AMBIGUOUS_PATTERN = re.compile(r"\bspolu\b")
_TOTAL_CODES = ["t", *("9" * digits for digits in range(2, 12))]
_UNION_MEMBER_NAMES = "de", "deu", "germany"  # a member of each of these unions
_WHOLE_NAMES = frozenset((*GENERIC_NAMES, *_TOTAL_CODES, *_UNION_MEMBER_NAMES))


def compute_name_hints(labels: Iterable[object]) -> Weights:
    """Return the bits of evidence in each label's name."""
    names = [str(label).strip().lower() for label in labels]
    present, text = set(names), "\n".join(names)
    has_stem = any(map(text.__contains__, _STEMS))  # a prefilter, much faster than the pattern
    if not has_stem and present.isdisjoint(_WHOLE_NAMES):
        return np.zeros(len(names))
    # 99 is an ordinary number if 95 occurs too. T is a stronger hint beside F and M.
    codes = [code for code in _TOTAL_CODES if code == "t" or code[:-1] + "5" not in present]
    bits_by_name = dict.fromkeys(GENERIC_NAMES, GENERIC_NAME_BITS) | dict.fromkeys(codes, CODE_BITS)
    bits_by_name |= {"t": GENERIC_NAME_BITS} if present == {"f", "m", "t"} else {}
    if not present.isdisjoint(_UNION_MEMBER_NAMES):
        bits_by_name |= dict.fromkeys(filter(_UNION_PATTERN.match, present), SUBSET_BITS)
    hints = np.array([bits_by_name.get(name, 0.0) for name in names])
    if has_stem:
        for i, match in enumerate(map(_NAME_PATTERN.match, names)):
            if match and match.lastindex:
                hints[i] = (
                    EXACT_NAME_BITS,
                    QUALIFIED_NAME_BITS,
                    CODE_BITS,
                    GENERIC_NAME_BITS,
                    SUBSET_BITS,
                )[match.lastindex - 1]
                if hints[i] > AMBIGUOUS_NAME_BITS and _AMBIGUOUS_PATTERN.search(names[i]):
                    hints[i] = AMBIGUOUS_NAME_BITS
    return hints


def is_subset_name(label: object) -> bool:
    """Return whether `label` names a subset or a union, which never covers all other labels."""
    return bool(compute_name_hints([label, *_UNION_MEMBER_NAMES])[0] == SUBSET_BITS)
