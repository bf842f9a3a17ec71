"""The kinds of bank by name, and how a bank is stored inside another file."""

from collections.abc import Mapping
from typing import Any

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.banks.concatenated import PART_CLASSES, ConcatenatedBank
from fastsep.banks.stored import select_by_prefix as select_by_prefix

BANK_CLASSES: dict[str, type[Bank]] = {**PART_CLASSES, ConcatenatedBank.kind: ConcatenatedBank}


def pack_bank(bank: Bank) -> dict[str, Any]:
    return {"bank_kind": bank.kind} | {f"bank.{name}": value for name, value in bank.to_arrays().items()}


def unpack_bank(arrays: Mapping[str, Array]) -> Bank:
    bank: Any = BANK_CLASSES[str(arrays["bank_kind"])].from_arrays(select_by_prefix(arrays, "bank."))
    return bank
