"""Runs the user's model with actions hooked in, and hands it back as it was.

The model belongs to the user, so every call *borrows* it: it takes the model's lock, turns off
dropout, adds its hooks, and undoes all of that afterwards. `HookedModel` (`hooked_model.py`) does
the borrowing, and has the model examined by `checks/` whenever it is new or has changed. Its base
class `ForwardRunner` (`forward.py`) makes whole forward passes, during which `ActivationHooks`
passes each activation through the actions of a `Program`. Read those three first.

`PreparedRun` compiles edits for some sequences, and makes the further runs that `Patch` and `Mean`
take their values from. `forward_editor.py` applies edits to passes that the user makes inside
`with model.edit(...)`, and `harness.py` refuses those that lm-evaluation-harness would misplace.
`known_products.py` and `activations.py` only save time.
"""
