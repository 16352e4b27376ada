"""Methods on what a model does: what it goes on to write, and the tasks that it takes up."""

from causal.behaviour.patchscopes import patchscope
from causal.behaviour.reasoning import audit_reasoning
from causal.behaviour.steering import steer
from causal.behaviour.task_heads import function_vector

__all__ = ["audit_reasoning", "function_vector", "patchscope", "steer"]
