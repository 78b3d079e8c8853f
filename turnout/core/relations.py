"""What one condition says about another. False means only that it could not be shown."""

from turnout.core.rules import (
    AddressIn,
    InSet,
    MacIs,
    NameIs,
    Network,
    Not,
    OnNetwork,
    OwnerIs,
    PortIn,
    ProtocolIn,
    SourceIn,
    SourcePortIn,
    Test,
    TransportIs,
)

ANCHORED_KINDS = ("suffix", "full", "sub")


def implies(narrow: Test | Not, wide: Test | Not) -> bool:
    """Whether `wide` holds for every flow for which `narrow` does."""
    match narrow, wide:
        case Not(a), Not(b):
            return implies(b, a)
        case _, Not(b):
            return _disjoint(narrow, b)
        case NameIs() as a, NameIs() as b:
            return _name_implies(a, b)
        case (AddressIn(inner), AddressIn(outer)) | (SourceIn(inner), SourceIn(outer)):
            return within(inner, outer)
        case OnNetwork(names), OnNetwork(more):
            return set(names) <= set(more)
        case ProtocolIn(few), ProtocolIn(many):
            return set(few) <= set(many)
        case (PortIn(some), PortIn(others)) | (SourcePortIn(some), SourcePortIn(others)):
            return all(any(c <= a and b <= d for c, d in others) for a, b in some)
        case InSet(part), InSet(whole) if whole.startswith("geosite:"):
            return set(whole.split("@")) <= set(part.split("@"))
        case OwnerIs(key), OwnerIs(other):
            return other in wider_owners(key)
    return narrow == wide


def wider_owners(key: str) -> list[str]:
    """The keys that hold whenever this one does, itself included."""
    kind, _, value = key.partition(":")
    return [key, f"app:{value}"] if kind == "process" else [key]


def excludes(one: Test | Not, other: Test | Not) -> bool:
    """Whether no flow meets both."""
    if isinstance(other, Not):
        return implies(one, other.test)
    if isinstance(one, Not):
        return implies(other, one.test)
    return _disjoint(one, other)


def within(inner: Network, outer: Network) -> bool:
    return inner.prefixlen >= outer.prefixlen and overlap(inner, outer)


def overlap(one: Network, other: Network) -> bool:
    return one.version == other.version and (
        one.network_address in other or other.network_address in one
    )


def _name_implies(narrow: NameIs, wide: NameIs) -> bool:
    if narrow == wide:
        return True
    if narrow.kind == "regexp" or wide.kind in ("regexp", "full"):
        return False
    if wide.kind == "keyword":
        return wide.value in narrow.value
    if narrow.kind == "keyword":
        return False
    if narrow.value == wide.value:
        return wide.kind == "suffix"
    return narrow.value.endswith(f".{wide.value}")


def _disjoint(one: Test | Not, other: Test) -> bool:
    match one, other:
        case NameIs() as a, NameIs() as b if a.kind in ANCHORED_KINDS and b.kind in ANCHORED_KINDS:
            return not (_name_implies(a, b) or _name_implies(b, a))
        case (AddressIn(first), AddressIn(second)) | (SourceIn(first), SourceIn(second)):
            return not overlap(first, second)
        case ProtocolIn(these), ProtocolIn(those):
            return set(these).isdisjoint(those)
        case (PortIn(some), PortIn(others)) | (SourcePortIn(some), SourcePortIn(others)):
            return not any(a <= d and c <= b for a, b in some for c, d in others)
        case (TransportIs(), TransportIs()) | (MacIs(), MacIs()):
            return one != other
        case OwnerIs(key), OwnerIs(rival) if key.startswith("user:") and rival.startswith("user:"):
            # A name and a number may be the same user.
            return key != rival and key[5:].isdigit() == rival[5:].isdigit()
    return False
