"""The handler that adds or replaces a list, once its contents have proved usable."""

import asyncio
import tempfile
from pathlib import Path

from turnout.api.handlers import Call, handles
from turnout.config.edits import AddList, AddRule, Edit, EditRequest
from turnout.config.lists import trial_feed, validate_list
from turnout.control import routes
from turnout.control.messages import Applied, NewList
from turnout.core import heap
from turnout.core.errors import BadInput
from turnout.lists.model import ListError
from turnout.storage.paths import state_dir


@handles(routes.ADD_LIST)
async def add_list(call: Call, new: NewList) -> Applied:
    edit = new.list
    try:
        feed = trial_feed(call.daemon.config, edit)
        if feed is None:
            await asyncio.to_thread(_check_contents, edit)
        elif error := await call.daemon.refresher.try_out(feed):
            raise BadInput(f"that address gave no list, so nothing was changed: {error}")
        edits: list[Edit] = [edit]
        if new.action is not None:
            edits.append(AddRule(f"list:{edit.name}", new.action, lift=True))
        return await call.daemon.edit(EditRequest(edits))
    finally:
        heap.trim_soon()


def _check_contents(edit: AddList) -> None:
    if not (edit.contents or b"").strip():
        raise BadInput("that file is empty, so nothing was changed")
    with tempfile.TemporaryDirectory(dir=state_dir()) as folder:
        path = Path(folder, "list")
        path.write_bytes(edit.contents or b"")
        try:
            validate_list(edit.format, path)
        except ListError as error:
            cause = str(error).removeprefix(f"{path}: ")
            raise BadInput(f"that file cannot be used, so nothing was changed: {cause}") from None
