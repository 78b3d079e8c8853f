"""Brings one feed's copy up to date. The old copy stays unless the new one is fit for use."""

import asyncio
import contextlib
import hashlib
import re
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnout.config.model import GEODATA
from turnout.core.text import printable
from turnout.lists.formats import read_list
from turnout.storage.downloads import Feed, Provider, Record, Validators, digest_of
from turnout.storage.files import write_atomically
from turnout.upstream.download import Connect, Download, DownloadError, Progress, download

MAX_NOTICE_BYTES = 4096

_ONE_WORD = re.compile(rb"[^\w.]*[A-Za-z_-]+[^\w.]*")

MAX_CHECKSUM_BYTES = 1 << 20  # room for a site that answers every path with its front page
MAX_ERROR_LENGTH = 500
_NOT_PUBLISHED = (400, 401, 403, 404, 410)
_AGENT_REFUSED = (400, 401, 403, 404, 406, 418, 451)
_DEVICE_ADVICE = {
    "x-hwid-not-supported": "the provider wants a device id: give it `device_id: true`",
    "x-hwid-max-devices-reached": "the account has reached its limit of devices",
}
_CHECKSUM = re.compile(rb"(?:\xef\xbb\xbf)?\s*([0-9a-fA-F]{64})(?:\s|$)")


def refuse_notice(data: bytes) -> None:
    """Tells a server's notice from a short list, which it would otherwise replace.

    A word such as `error` reads as a top-level domain, and a notice may hold a host's name.
    """
    if len(data) > MAX_NOTICE_BYTES:
        return
    try:
        format, parsed = read_list(data)
    except ValueError:
        return  # loading it names the cause
    if format != "plain" or not len(parsed):
        return
    if _ONE_WORD.fullmatch(data):
        raise ValueError(
            "the download is one word, probably a server's error message; "
            "end it with a dot if it is a name"
        )
    if parsed.skipped.count > len(parsed):
        raise ValueError("the download is mostly not entries, probably a server's error message")


async def update(feed: Feed, connect: Connect, progress: Progress | None = None) -> Record:
    """Returns the record as it now stands; a failure is its `error`."""
    cache = feed.cache
    await asyncio.to_thread(cache.drop_if_damaged)
    old = cache.record()
    try:
        if feed.provider:
            fetched = Download(
                await _subscribe(feed, feed.provider, connect, progress), Validators()
            )
        else:
            fetched = await download(
                cache.remote.url,
                connect,
                validators=old.validators,
                limit=feed.limit,
                progress=progress,
            )
        body, validators, may_be_cut, _ = fetched
        now = time.time()
        new = Record(1, old.digest, validators, old.changed, checked=now, tried=now)
        if body is not None:
            if cache.kind in GEODATA:
                await _verify(feed, body, connect)
            if body and may_be_cut:
                await _confirm_whole(feed, body, connect)
            if (digest := await asyncio.to_thread(_store, feed, body, old)) != old.digest:
                new = replace(new, digest=digest, changed=now)
        await asyncio.to_thread(cache.save, new)
    except DownloadError as error:
        cause = str(error) + ("" if error.status else feed.if_unreachable)
    except ValueError as error:
        cause = str(error)
    except OSError as error:
        cause = f"cannot be stored: {error.strerror}"
    else:
        if new.digest != old.digest:
            with contextlib.suppress(OSError):
                cache.keep_only(new.digest, old.digest)  # a reader may be about to open the old
        return new
    cause = printable(cause)[:MAX_ERROR_LENGTH]
    failed = replace(cache.record(), tried=time.time(), failures=old.failures + 1, error=cause)
    with contextlib.suppress(OSError):
        await asyncio.to_thread(cache.save, failed)
    return failed


async def _subscribe(
    feed: Feed, provider: Provider, connect: Connect, progress: Progress | None
) -> bytes:
    """Stores a subscription and returns its receipt. If no agent is served, the first says why.

    It asks without validators, since the quota changes while the nodes stay the same.
    """
    failures: list[Exception] = []
    secret_headers = await asyncio.to_thread(provider.headers)
    for agent in provider.agents:
        headers: Mapping[str, str] = {}
        try:
            body, _, _, headers = await download(
                feed.cache.remote.url,
                connect,
                limit=feed.limit,
                progress=progress,
                agent=agent,
                secret_headers=secret_headers,
            )
            return await asyncio.to_thread(provider.store, body or b"", headers, agent)
        except DownloadError as error:
            failures.append(error)
            headers, may_be_agent = error.headers, error.status in _AGENT_REFUSED
        except ValueError as error:
            failures.append(error)
            may_be_agent = feed.cache.copy() is None
        for header, advice in _DEVICE_ADVICE.items():
            if headers.get(header) == "true":
                raise ValueError(f"{advice} ({failures[-1]})")
        if not may_be_agent:
            break
    raise failures[0]


def _store(feed: Feed, body: bytes, old: Record) -> str:
    if not body or body.isspace():
        raise ValueError("the download is empty")
    if feed.provider is None and feed.cache.kind not in GEODATA:
        refuse_notice(body)
    digest = digest_of(body)
    if digest != old.digest:
        path = feed.cache.path_of(digest)
        write_atomically(path, body)
        try:
            feed.validate(path)
        except ValueError as error:
            path.unlink(missing_ok=True)
            cause = str(error).replace(str(path), "").lstrip(": ")
            raise ValueError(f"the download cannot be used: {cause}") from None
    return digest


async def _confirm_whole(feed: Feed, body: bytes, connect: Connect) -> None:
    """Two transfers seldom break off at the same byte."""
    old = await asyncio.to_thread(copy.read_bytes) if (copy := feed.cache.copy()) else b""
    if body == old:
        return
    if old.startswith(body) and b"\n" not in old[len(body) - 1 : len(body) + 2]:
        raise ValueError("the download was cut short in the middle of a line")
    again = await download(feed.cache.remote.url, connect, limit=feed.limit)
    if len(again.body or b"") != len(body):
        raise ValueError("the download may be cut short: it has no length, and two tries differ")


async def _verify(feed: Feed, body: bytes, connect: Connect) -> None:
    """Against `URL.sha256sum`, which the v2fly releases must have and a mirror may."""
    url = feed.cache.remote.url
    # The default ASN database is not known to come with one.
    is_required = feed.cache.kind != "asn" and url == GEODATA[feed.cache.kind].url
    parts = urlsplit(url)
    beside = parts._replace(path=f"{parts.path or '/'}.sha256sum").geturl()
    try:
        published = (await download(beside, connect, limit=MAX_CHECKSUM_BYTES)).body or b""
    except DownloadError as error:
        if error.status in _NOT_PUBLISHED and not is_required:
            return
        raise DownloadError(f"its checksum cannot be fetched: {error}") from None
    if (found := _CHECKSUM.match(published)) is None:
        if is_required or not published.lstrip().startswith(b"<"):
            raise ValueError("its .sha256sum file holds no checksum")
    elif found[1].lower().decode() != (await asyncio.to_thread(hashlib.sha256, body)).hexdigest():
        raise ValueError("the download does not match its SHA-256 checksum")
