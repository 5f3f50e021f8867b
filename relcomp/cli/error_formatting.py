"""An error's text on the command line: its message, and the flags for its hints' options."""

from relcomp.cli.argument_parser import DESIGN_OPTIONS, PER_FILE_OPTIONS
from relcomp.errors import RelcompError
from relcomp.hints import Option

# Flags that take a value, by the name of the Python option.
_FLAGS_BY_NAME = {
    **{
        name.replace("-", "_"): f"--{name} {metavar}"
        for name, (metavar, _) in (PER_FILE_OPTIONS | DESIGN_OPTIONS).items()
    },
    "memory_limit": "--memory-limit SIZE",
    "number": "--number NAME",
    "max_iterations": "--max-iterations N",
    "tol": "--tol X",
    "prior": "--prior N",
    "sample_size": "--sample-size N",
    "max_sweeps": "--max-sweeps N",
    "bounds": "--bounds LOW,HIGH",
    "weight_bounds": "--weight-bounds LOW,HIGH",
    "sd": "--sd FILE:N in relcomp reweight and synthesize",
    "ignore": "--ignore A,B",
    "backoff": "--backoff A,B",
    "unmatched": "--unmatched drop",
    "rc.fit_margins": "relcomp fit",
    "rc.harmonize": "--harmonize SHARE",
}
# Equivalents of one specific value or object. They take precedence.
_FLAGS_BY_OPTION = {
    Option("weight", "None"): "--records",
    Option("missing", "'prorate'"): "--missing prorate",
    Option("missing", "'free'"): "--missing free",
    Option("missing", "'unobserved'"): "--missing unobserved",
    Option("missing", "'label'"): "--missing label",
    Option("unmatched", "'keep'"): "--unmatched keep",
    Option("replace", "True"): "--replace",
    Option("keep_sources", "True"): "--keep-sources",
    Option("error.partial"): "--allow-misses",
    Option("a bound of type str"): """written in double quotes, as in --given 'A>="3"'""",
}


def format_error(error: RelcompError) -> str:
    """Return the message, and a line with the flag for each option that a hint recommends."""
    options = (option for hint in error.hints for option in hint.options)
    equivalents = dict.fromkeys(filter(None, map(_format_equivalent_flag, options)))
    lines = [f"relcomp: {error}"]
    if equivalents:
        lines.append(f"On the command line, {'; '.join(equivalents)}.")
    return "\n".join(lines)


def _format_equivalent_flag(option: Option) -> str | None:
    if flag := _FLAGS_BY_OPTION.get(option):
        return f"{option} is {flag}"
    if flag := _FLAGS_BY_NAME.get(option.name):
        return f"{option.name}{'' if option.value is None else '='} is {flag}"
    return None
