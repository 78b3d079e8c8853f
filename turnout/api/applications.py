"""The applications as the control API shows them, and which of them are favourites."""

import asyncio
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from turnout.apps.catalog import Catalog
from turnout.apps.model import App
from turnout.core.errors import BadInput, Failure
from turnout.storage.private import read_private, write_private

if TYPE_CHECKING:
    from turnout.apps.icons import Icon, Icons

VERSION = 1
MAX_FAVOURITES = 5000
MAX_ID = 1024
ICON_SECONDS = 30.0  # for which one look at the disk serves a page's many requests
MAX_REMEMBERED = 4096  # running programs with no entry


class _Favourites(msgspec.Struct):
    version: int
    ids: list[str] = []


class Applications:
    def __init__(self, state: Path, catalog: Catalog) -> None:
        self._path, self._catalog = state / "favourites.json", catalog
        self._users: set[int] = set()
        self._seen_running: dict[str, App] = {}
        self._icons: dict[int | None, tuple[float, Icons, dict[str, str | None]]] = {}
        self._saving = asyncio.Lock()

    @property
    def users(self) -> list[int]:
        """Those who have asked, and whose own applications therefore count."""
        return sorted(self._users)

    @property
    def warnings(self) -> list[str]:
        return self._catalog.warnings

    def include(self, user: int | None) -> None:
        if user is not None:
            self._users.add(user)

    async def installed(self) -> list[App]:
        return await asyncio.to_thread(self._catalog.apps, self.users)

    async def listing(self, refresh: bool = False) -> list[App]:
        """With what runs now."""
        apps = await asyncio.to_thread(self._catalog.listing, self.users, refresh=refresh)
        if len(self._seen_running) > MAX_REMEMBERED:
            self._seen_running.clear()
        self._seen_running |= {app.id: app for app in apps if app.source == "running"}
        return apps

    async def choosable(self) -> list[App]:
        """Also the programs that were listed, and have ended before the choice was saved."""
        apps = await self.listing()
        return list((self._seen_running | {app.id: app for app in apps}).values())

    async def with_icons(self, user: int | None, apps: list[App]) -> list[App]:
        """Without the names of icons that have no file for that user."""
        icons = self._look_at_icons(user, apps)

        def checked() -> list[App]:
            return [app if icons.has(app.icon) else replace(app, icon=None) for app in apps]

        return await asyncio.to_thread(checked)

    async def icon(self, user: int | None, identity: str) -> "Icon | None":
        if user not in self._icons or time.monotonic() - self._icons[user][0] > ICON_SECONDS:
            self._look_at_icons(user, await self.installed())
        _, icons, names = self._icons[user]
        return await asyncio.to_thread(icons.read, names.get(identity))

    def _look_at_icons(self, user: int | None, apps: list[App]) -> "Icons":
        from turnout.apps.icons import Icons

        icons = Icons(user)
        self._icons[user] = time.monotonic(), icons, {app.id: app.icon for app in apps}
        return icons

    async def favourites(self) -> list[str]:
        return await asyncio.to_thread(self._read)

    async def mark(self, identity: str, is_favourite: bool) -> None:
        if not 0 < len(identity) <= MAX_ID:
            raise BadInput(f"an application's id has from 1 to {MAX_ID} characters")
        async with self._saving:
            ids = [each for each in await self.favourites() if each != identity]
            ids += [identity] * is_favourite
            if len(ids) > MAX_FAVOURITES:
                raise BadInput(f"there are {MAX_FAVOURITES} favourites, which is the limit")
            data = msgspec.json.encode(_Favourites(VERSION, ids))
            try:
                await asyncio.to_thread(write_private, self._path, data)
            except OSError as error:
                raise Failure(f"cannot write {self._path}: {error.strerror}") from None

    def _read(self) -> list[str]:
        try:
            stored = msgspec.json.decode(read_private(self._path), type=_Favourites)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise Failure(f"cannot read {self._path}: {error.strerror}") from None
        except msgspec.DecodeError:
            raise Failure(f"{self._path} is damaged; delete it to start again") from None
        if stored.version != VERSION:
            raise Failure(f"{self._path} was written by another version of Turnout")
        return stored.ids
