"""A program on a terminal that a test types into."""

import os
import select
import subprocess
import termios
from contextlib import suppress

from tests.rig.rig import until


class Terminal:
    def __init__(self, command, env):
        self._ours, theirs = os.openpty()
        self.resize(24, 80)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        # setsid makes it the program's controlling terminal, so that a new size reaches the program.
        command = ["setsid", "--ctty", "--wait", *map(str, command)]
        self.process = subprocess.Popen(command, env=env | {"TERM": "xterm"}, **streams)
        os.close(theirs)
        self._unread = ""

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def type(self, text):
        os.write(self._ours, text.encode())

    def expect(self, text):
        def shown():
            with suppress(OSError):
                while select.select([self._ours], [], [], 0)[0]:
                    self._unread += os.read(self._ours, 65536).decode(errors="replace")
            return text in self._unread

        try:
            until(shown)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self._unread!r}") from None
        self._unread = self._unread.partition(text)[2]

    def check_shell(self):
        """The shell knows the window's size, Ctrl-C ends only its command, and its exit code comes back."""
        self.type("stty size\n")
        self.expect("24 80")
        self.resize(50, 132)
        self.type('until [ "$(stty size)" = "50 132" ]; do sleep 0.05; done; echo re""sized\n')
        self.expect("resized")
        self.type("sh -c 'echo wait\"\"ing; exec sleep 600'\n")
        self.expect("waiting")
        self.type("\x03")
        self.expect("^C")
        self.type("echo code $?; exit 9\n")
        self.expect("code 130")
        assert self.process.wait(30) == 9

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
