import pytest

import relcomp as rc
from relcomp.cli.error_formatting import format_error
from tests.random_models import load_binary


def test_cycle_error_suggests_fit_margins():
    joint = load_binary("ABC", 1, 0, 2, 0, 3, 4, 5, 6)
    margins = [joint.marginal(*pair) for pair in ("AB", "BC", "AC")]
    with pytest.raises(rc.NotComposableError, match=r"form a cycle.*rc\.fit_margins") as error:
        rc.compose(*margins).to_pandas()
    assert "rc.fit_margins is relcomp fit" in format_error(error.value)
    assert rc.fit_margins(margins).num_rows() == 6


@pytest.mark.parametrize("scopes", [("AB", "BC"), ("AB", "BC", "AC"), ("A", "B", "AB")])
def test_error_omits_fit_margins_unless_a_cycle_is_the_cause(scopes):
    tables = [load_binary(scope) for scope in scopes]
    index = scopes.index("BC") if "BC" in scopes else 2
    tables[index] = load_binary(scopes[index], 1, 1, 0, 0)
    with pytest.raises(rc.NotComposableError) as error:
        rc.compose(*tables).to_pandas()
    assert "fit_margins" not in str(error.value)
