"""What every room needs, and what knows nothing of models or prompts.

Each module stands alone. `errors` has the one exception and warning class, and the checks of
arguments. `storage` writes files whole or not at all. `statistics` gives the intervals and p-values
that results show. `interrupts` makes sure that Ctrl-C leaves no hook on the user's model.
`progress` draws the bar, `extras` imports optional packages, and `docstrings` adds the common
arguments to the docstrings of public functions. `ranks/` keeps the processes of a distributed job
in step.
"""
