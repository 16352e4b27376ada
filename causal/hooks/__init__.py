"""Model architecture, sites, edits and the hook manager. Only this package knows what a block is."""

from causal.hooks.manager import HookManager

__all__ = ["HookManager"]
