from typing import Any, TypedDict
class Resources(TypedDict, total=False):
    memory: Any
