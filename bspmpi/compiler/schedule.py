"""Reads a GPU program's scheduled text: its products, and where its collectives lie among them."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
)
_LIBRARY_PRODUCT = re.compile(r'custom_call_target="__(cublas\$|cudnn\$conv)')
_CALLED = re.compile(r"\b(?:calls|body|branch_computations|\w+_computation)=(\{.*?\}|%[\w.-]+)")
_NAME = r"%[\w.-]+"


class Product(NamedTuple):
    is_convolution: bool
    operands: str  # XLA's name for their type, such as bf16
    is_exact: bool  # whether its `precision` rules out TF32


@dataclass
class Collective:
    kind: str
    nbytes: int  # that a rank puts in
    start: int  # how many products come before it starts
    end: int  # and before the program waits for it


@dataclass
class Schedule:
    """In the order in which they run. A loop's body, and each branch, counts once."""

    products: list[Product] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)

    def early_share(self) -> float:
        """Of the collectives' bytes, those that start before the last tenth of the products."""
        early = sum(x.nbytes for x in self.collectives if x.start <= 0.9 * len(self.products))
        return early / max(sum(x.nbytes for x in self.collectives), 1)


def read_schedule(text: str) -> Schedule:
    bodies = dict(re.findall(rf"^(?:ENTRY )?({_NAME}) .*\n((?: .*\n)*)\}}", text, re.MULTILINE))
    schedule = Schedule()

    def walk(body: str) -> None:
        types: dict[str, str] = {}
        started: dict[str, list[Collective]] = {}
        for name, kind, operation, given, settings in _INSTRUCTION.findall(bodies[body]):
            types[name], operands = kind, re.findall(_NAME, given)
            place, known = len(schedule.products), len(schedule.collectives)
            if operation.endswith("-done"):
                for collective in started.get(operands[0], []):
                    collective.end = place
            elif match := _COLLECTIVE.fullmatch(operation):
                nbytes = sum(_bytes(types[operand]) for operand in operands)
                schedule.collectives.append(Collective(match[1], nbytes, place, place))
            elif operation in ("dot", "convolution") or _LIBRARY_PRODUCT.search(settings):
                is_convolution, dtype = "dim_labels=" in settings, types[operands[0]].split("[")[0]
                is_exact = "highest" in settings.lower()
                schedule.products.append(Product(is_convolution, dtype, is_exact))
            else:
                for callee in re.findall(_NAME, " ".join(_CALLED.findall(settings))):
                    walk(callee)
            started[name] = schedule.collectives[known:]

    (entry,) = re.findall(rf"^ENTRY ({_NAME})", text, re.MULTILINE)
    walk(entry)
    return schedule


def _bytes(kind: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", kind)
    return sum(
        int(bits or 8) * math.prod(map(int, filter(None, shape.split(",")))) // 8
        for bits, shape in arrays
    )
