import os
import re
import subprocess
import sys

import pytest

from trimtab.metrics import ConsoleWriter, console

ON_A_TERMINAL = """
import logging
from trimtab.errors import notify
from trimtab.metrics import ConsoleWriter
writer = ConsoleWriter()
for steps in (0, 50):
    writer.start(steps, 100)
    notify("a [/bold] notice")
    print("result")
    writer.write({"steps": steps + 50, "episode/return": 21.5})
    writer.stop()
    logging.basicConfig(format="%(message)s")
"""


def test_plain_lines_come_every_five_seconds_and_at_the_end(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(console, "clock", lambda: clock[0])
    writer = ConsoleWriter()
    writer.start(1000, 8000)
    for second in range(1, 8):
        clock[0] = second
        validation = {"val/return": -1234.6} if second == 6 else {}
        writer.write({"steps": 1000 + 1000 * second, "episode/return": second / 4} | validation)
    writer.stop()
    writer.stop()
    assert capsys.readouterr() == (
        "",
        "6,000/8,000 steps  1,000/s  return 1.25  0:00:02 left\n"
        "8,000/8,000 steps  1,000/s  return 1.75  validation -1,235\n",
    )


def test_notices_get_their_own_line_on_a_terminal():
    ours, theirs = pytest.importorskip("pty").openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    piped = subprocess.check_output([sys.executable, "-c", ON_A_TERMINAL], stderr=theirs, env=environment)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        sent = b""
        while sent.count(b"\n") < 4:
            sent += terminal.read(65536)
    visible = [line.split("\x1b[2K")[-1] for line in sent.decode().split("\r\n")]
    screen = [re.sub(r"\x1b\[[?\d;]*\w", "", line) for line in visible]
    assert piped == b"result\nresult\n"
    assert screen[0] == screen[2] == "a [/bold] notice"
    assert re.fullmatch(r"\S+ +100/100 steps  \S+/s  return 21.5", screen[3])
