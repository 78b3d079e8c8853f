"""The far end of the load: checks each cell, and returns it after a line that names the source."""

import asyncio

from soak import cells
from soak.plan import CELL_PORT, SNIFFED_PORT


class Sites:
    def __init__(self, services, findings):
        self._findings = findings
        self.tampering = self.stalling = False  # for the controls
        for port in (CELL_PORT, SNIFFED_PORT):
            services.tcp(port, self._stream)
        services.udp(CELL_PORT, lambda seen, cell: seen.line() + self._echo(seen, cell))

    async def _stream(self, seen, reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(seen.line())
        while True:
            cell = await reader.readexactly(cells.SIZE)
            while self.stalling:
                await asyncio.sleep(0.05)
            writer.write(self._echo(seen, cell))
            await writer.drain()

    def _echo(self, seen, cell):
        if not cells.is_whole(cell):
            self._findings.add("corruption", f"a damaged cell arrived: {seen}")
        if self.tampering:
            return cell[:600] + bytes([cell[600] ^ 1]) + cell[601:]
        return cell
