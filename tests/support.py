"""Run scripts and functions in real processes."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHON = [sys.executable]
FERRY = [sys.executable, "-m", "torchferry"]
RUN = [*FERRY, "run"]


def free_port():
    """Below the ports that the system hands out, so that no other test's socket takes it before it is used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def execute(command, *, env=None, cwd=None, stdin="", timeout=240):
    """Run a command to its end, then end whatever it left running."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            text=True,
            start_new_session=True,
        )
        try:
            child.communicate(stdin, timeout)
        except subprocess.TimeoutExpired as error:
            err.seek(0)
            raise AssertionError(f"{error}\n{err.read()}") from None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL) if os.name == "posix" else child.kill()
            child.wait()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, child.returncode, out.read(), err.read())


def succeed(command, **options):
    done = execute(command, **options)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done


def in_child(function, *args, start_method="spawn"):
    """Return function(*args) as computed in a real second process."""
    import torchferry

    [value] = torchferry.spawn(lambda _rank, *args: function(*args), args=args, start_method=start_method)
    return value
