"""Filling in DNS servers."""

from turnout.config import edits
from turnout.config.draft import Draft


def offer(draft: Draft, edit: edits.OfferDns) -> None:
    settings = [(["dns", "direct"], edit.direct), (["dns", "tunnel"], edit.tunnel)]
    settings += [(["dns", "names", suffix], servers) for suffix, servers in edit.names.items()]
    for keys, servers in settings:
        if not servers:
            continue
        old = draft.document.get(keys)
        if old is None or old.null:
            draft.set(keys, [*servers])
            draft.report(f"Set {'.'.join(keys)}", lambda _: "it applies to every profile")
        else:
            draft.report(f"Kept {'.'.join(keys)}", lambda _: "the file sets it already")
