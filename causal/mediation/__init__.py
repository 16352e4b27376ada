"""Total, direct and indirect effects, and the searches that build on them."""

from causal.mediation.analysis import mediate
from causal.mediation.paths import path_patch, self_repair
from causal.mediation.screening import screen
from causal.mediation.selection import select_mediators
from causal.mediation.tracing import trace

__all__ = ["mediate", "path_patch", "screen", "select_mediators", "self_repair", "trace"]
