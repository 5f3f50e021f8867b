from .api.binary_operations import anticipate, consistent, kl_divergence
from .api.bounds_table import Bounds
from .api.comparison import compare_distributions
from .api.composition import compose, network
from .api.control_loading import control
from .api.database import Database, connect, distribution, relation
from .api.distribution import Conditional, Distribution
from .api.error_table import ErrorTable
from .api.fusion import bounds, matching_variables
from .api.lazy_table import Table
from .api.learning import learn
from .api.margin_fitting import fit_margins, harmonize
from .api.network_import import from_pgmpy, from_pyagrum, read_bif
from .api.relation import Relation
from .api.shrinkage import shrink_estimates
from .api.structure import RecursiveModel, expression
from .api.survey_design import SurveyDesign
from .api.validity_report import Validity
from .api.weighting import reweight
from .api.weighting_result import Weighting
from .errors import (
    ImpossibleEvidenceError,
    InputError,
    NotComposableError,
    NotConvergedError,
    RelcompError,
    TooLargeError,
)
from .expressions import Expression
from .fitting.control_targets import Control
from .model.evidence_conditions import between, other_than

__all__ = [
    "Bounds",
    "Conditional",
    "Control",
    "Database",
    "Distribution",
    "ErrorTable",
    "Expression",
    "ImpossibleEvidenceError",
    "InputError",
    "NotComposableError",
    "NotConvergedError",
    "RecursiveModel",
    "Relation",
    "RelcompError",
    "SurveyDesign",
    "Table",
    "TooLargeError",
    "Validity",
    "Weighting",
    "anticipate",
    "between",
    "bounds",
    "compare_distributions",
    "compose",
    "connect",
    "consistent",
    "control",
    "distribution",
    "expression",
    "fit_margins",
    "from_pgmpy",
    "from_pyagrum",
    "harmonize",
    "kl_divergence",
    "learn",
    "matching_variables",
    "network",
    "other_than",
    "read_bif",
    "relation",
    "reweight",
    "shrink_estimates",
]
