"""The processes of a `torchrun` job, and how they stay in step.

Each process is a *rank*, and every rank runs the user's whole program. A *replica* is the ranks
that between them hold one copy of the model. A *collective* is an operation, such as a sum over
ranks, that returns only once all of them have issued it. So a rank that decides anything alone
leaves the others waiting, or makes them add up unrelated numbers.

Start with `team.py`, whose `Ranks` agree on values and leave a *block* of code together. The rest
is for when a rank fails, and costs no communication until then:

1. `ledger.py` notes each collective that this rank issues.
2. A rank that fails says so in torch's store, which is a table that all ranks can reach.
3. A thread on every rank (`watcher.py`) sees that, stops new collectives, and posts its ledger.
4. `world.py` issues a *dummy*, of zeros, for each collective that another rank is waiting in.
5. All ranks are now in step again, and raise the same error (`failures.py`).

If a rank dies or freezes, or those steps do not finish, the watcher ends the job and says why.
`generators.py` gives all ranks the same random numbers.
"""

from causal.support.ranks.ledger import add_up
from causal.support.ranks.team import (
    ALONE,
    Ranks,
    agreed,
    attempt_together,
    current_ranks,
    enclosing_ranks,
)

__all__ = [
    "ALONE",
    "Ranks",
    "add_up",
    "agreed",
    "attempt_together",
    "current_ranks",
    "enclosing_ranks",
]
