import os
import re

from turnout.daemon.console import MAX_WAITING_LINES, LogWriter


def test_a_reader_that_stalls_holds_nobody_up_and_is_told_what_it_missed():
    reading, writing = os.pipe()
    count = 3 * MAX_WAITING_LINES
    with open(reading) as reader, open(writing, "w") as stream:
        writer = LogWriter(stream)
        for _ in range(count):
            writer.write("x" * 999 + "\n")
        writer.close()
        seen = told = 0
        while seen + told < count:
            if missed := re.match(r"warning: (\d+) lines", reader.readline()):
                told += int(missed[1])
            else:
                seen += 1
    assert seen + told == count and told > MAX_WAITING_LINES <= seen
