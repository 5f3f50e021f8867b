import pytest

from relcomp.config import override_config

LOOKUP_CONFIGS = {
    "default": {},
    "linear_search": {"forced_strategy": "sql"},
    "guide_table": {"forced_strategy": "sql", "max_linear_search_outcomes": 0},
}


@pytest.fixture(scope="module", params=LOOKUP_CONFIGS)
def lookup_strategy(request):
    """Also force SQL, and its guide table, which by default only stages with many outcomes use."""
    with override_config(**LOOKUP_CONFIGS[request.param]):
        yield request.param
