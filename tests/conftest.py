import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from relcomp.config import override_config

# OpenBLAS reads this when NumPy is imported. Its idle threads then sleep after 2^4 cycles, instead
# of spinning on the core that the other xdist worker needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("RELCOMP_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def restore_config(request):
    """Undo a test's calls of `set_config`, and leave small models to SQL.

    Otherwise arrays would answer nearly every query, and the oracle would never check the SQL.
    """
    uses_defaults = request.node.get_closest_marker("default_strategy") is not None
    with override_config(use_dense_tables=uses_defaults):
        yield


@pytest.fixture(autouse=True)
def reset_default_connection():
    """Undo the effect of reading `connection` on the default database, which all tests share.

    After that read, the backend runs two more statements per table to detect a user's transaction.
    """
    yield
    if database := sys.modules.get("relcomp.api.database"):
        for default in database._default_databases.values():
            default._engine.backend._is_connection_exposed = False


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets, which are not part of the project."""
    default_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    directory = Path(os.environ.get("RELCOMP_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; set RELCOMP_DATA to their directory")
    return directory
