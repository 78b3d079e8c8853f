"""Host names in the one form in which they are compared."""

import re

MAX_NAME_LENGTH = 253
MAX_LABEL_LENGTH = 63
_MAX_TYPED_LENGTH = 1024  # Unicode mapping can shrink a name, but punycode takes quadratic time

_LABELS = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_STRAY = re.compile(r"[^a-z0-9_.-]")


def normalise_name(text: str) -> str:
    """Lower-case punycode with no trailing dot. Raises `ValueError` with the cause."""
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    if len(name) <= MAX_NAME_LENGTH and _LABELS.fullmatch(name):
        return name
    raise ValueError(_fault(name))


def _to_ascii(text: str) -> str:
    import idna

    if len(text) > _MAX_TYPED_LENGTH:
        raise ValueError(f"a name has at most {MAX_NAME_LENGTH} characters")
    try:
        mapped = idna.uts46_remap(text, std3_rules=False)
    except idna.IDNAError:
        raise ValueError("the name has a character that no host name may have") from None
    # Not idna.encode, which refuses underscores and the symbols that browsers accept.
    return ".".join(
        label if label.isascii() else "xn--" + label.encode("punycode").decode()
        for label in mapped.split(".")
    )


def _fault(name: str) -> str:
    if not name:
        return "the name is empty"
    if stray := _STRAY.search(name):
        return f"a name cannot contain {stray[0]!r}"
    if len(name) > MAX_NAME_LENGTH:
        return f"a name has at most {MAX_NAME_LENGTH} characters"
    if "" in name.split("."):
        return "the name has an empty label (a stray dot)"
    return f"a label has at most {MAX_LABEL_LENGTH} characters"
