"""`causal check`: tests the library on the user's own model and hardware.

`comparisons.py` makes four calls, each beside the loop that a user would write for it. Those loops
run on the plain torch hooks of `plain_hooks.py`, and `trials.py` times both sides and judges the
difference. `engines.py` runs the fast and the plain engine at every kind of site. Start reading at
`check_model` in `report.py`, which prints all of it.
"""

from causal.checking.report import Report, check_model, refuse_ranks

__all__ = ["Report", "check_model", "refuse_ranks"]
