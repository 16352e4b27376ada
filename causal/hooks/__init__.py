"""Sites, edits, and the hooks that apply them. Only this package knows what a block is."""

from causal.hooks.manager import HookManager

__all__ = ["HookManager"]
