import itertools
import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path

from mmedge.commands.main import main
from tests.support.forking import run_in_child


def run_until_killed(function, call_number, *arguments, is_new_interpreter=False):
    """Run a command that gets SIGKILL just before its `call_number`-th call of `function`.

    It runs in a forked child, which imports nothing again, unless `is_new_interpreter`.
    """
    name = f"{function.__module__}.{function.__qualname__}"
    arguments = [name, str(call_number), *map(str, arguments)]
    if is_new_interpreter:
        command = [sys.executable, "-m", "tests.support.fault_injection", *arguments]
        exit_code = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode
    else:
        exit_code = run_in_child(lambda: _run_command(*arguments))
    assert exit_code == -signal.SIGKILL


def _run_command(qualified_name, call_number, *arguments):
    owner_name, _, name = qualified_name.rpartition(".")
    owner, call_numbers = pkgutil.resolve_name(owner_name), itertools.count(1)
    original = getattr(owner, name)

    def kill_or_call(*args, **kwargs):
        if next(call_numbers) == int(call_number):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, kill_or_call)
    main(arguments)


if __name__ == "__main__":
    _run_command(*sys.argv[1:])
