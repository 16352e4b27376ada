"""A rank's ledger reaches the others through the job's store, as JSON."""

import torch

from causal.support.ranks.ledger import Account, Collective, accounts_from_json, accounts_to_json


def test_accounts_come_back_from_json_as_they_were():
    account = Account(members=(0, 2), count=2, checksum=-(2**62) - 1)
    account.recent.append((1, Collective("sum", 12, torch.bfloat16, "cuda")))
    account.recent.append((4, Collective("gather", 3, torch.uint8, "cpu")))
    accounts = {"0": account, "1": Account(members=(0, 1))}
    assert accounts_from_json(accounts_to_json(accounts).encode()) == accounts
