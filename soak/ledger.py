"""Edits the configuration, and holds the file to every answer that the daemon gave."""

import asyncio
import copy
import itertools

import yaml

from turnout.config.edits import AddRule, RemoveRule
from turnout.control.client import NotAnswering
from turnout.core.errors import BadInput, Failure

COMMENT = "# No edit may lose this line.\n"
MOST_RULES = 20


class Ledger:
    def __init__(self, path, document, control, findings):
        self.path, self._document = path, document
        self._control, self._findings = control, findings
        self._numbers = itertools.count(1)
        self._rules = []
        self._unsure = None  # what an edit that got no answer would have made of them
        self.turn = asyncio.Lock()
        path.touch(0o600)
        path.write_text(COMMENT + yaml.safe_dump(document, sort_keys=False))

    async def edit(self):
        """Adds a rule and drops the oldest, as one edit."""
        async with self.turn:
            if self._unsure is not None:
                self._check_file()
            rule = f"edit{next(self._numbers)}.example -> block"
            dropped = self._rules[: len(self._rules) >= MOST_RULES]
            after = [*self._rules[len(dropped) :], rule]
            edits = AddRule(rule), *map(RemoveRule, dropped)
            try:
                await asyncio.to_thread(self._control.apply, *edits)
            except NotAnswering:
                self._unsure = after
                self._findings.counts["edits cut short"] += 1
            except (BadInput, Failure):
                self._findings.counts["edits refused"] += 1
            else:
                self._rules = after
                self._findings.counts["edits acknowledged"] += 1
                return True
            return False

    def edit_by_hand(self):
        """Gives a reload something to do. The caller holds the turn."""
        self._check_file()
        rule = f"hand{next(self._numbers)}.example -> block"
        self.save(f"{self.path.read_text()}  - {rule}\n".encode())
        self._rules.append(rule)

    def save(self, data):
        draft = self.path.with_name("by-hand")
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.replace(self.path)

    async def check(self):
        async with self.turn:
            self._check_file()
            try:
                running = str(await asyncio.to_thread(self._control.rules))
            except Failure as error:
                self._findings.add("config", f"the daemon does not list its rules: {error}")
                return
        if lost := [rule for rule in self._rules if rule.split()[0] not in running]:
            self._findings.add("config", f"the daemon runs without {lost}")

    def _check_file(self):
        text, unsure, self._unsure = self.path.read_text(), self._unsure, None
        try:
            found = yaml.load(text, yaml.CSafeLoader)
        except yaml.YAMLError as error:
            found = error
        if unsure is not None and found == self._with(unsure):
            self._rules = unsure
        if found != self._with(self._rules) or not text.startswith(COMMENT):
            ending = text[-400:]
            self._findings.add("config", f"expected {self._rules[-3:]} last, but found {ending!r}")

    def _with(self, rules):
        document = copy.deepcopy(self._document)
        document["split_tunnel"]["rules"] += rules
        return document
