"""Checks whose verdict is on the device. They wait until the host has to wait anyway."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.checks: list[tuple[Tensor, Callable[[], None]]] = []


_waiting = _Waiting()


def check_later(suspect: Tensor, complain: Callable[[], None]) -> None:
    """`complain` is called if the scalar `suspect` turns out to be true."""
    _waiting.checks.append((suspect, complain))


def settle() -> None:
    checks = _waiting.checks
    discard()
    if checks:
        verdicts = torch.stack([suspect.to(checks[0][0].device) for suspect, _ in checks]).tolist()
        failed = (complain for (_, complain), bad in zip(checks, verdicts, strict=True) if bad)
        for complain in dict.fromkeys(failed):
            complain()


def discard() -> None:
    _waiting.checks = []
