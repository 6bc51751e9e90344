import subprocess
import sys

TRAINING_LIBRARIES = "torch", "transformers", "onnx"

_PRELUDE = """
import sys
sys.modules.update(dict.fromkeys({blocked_modules!r}))
def reject_sockets(event, arguments):
    assert not event.startswith("socket."), event
sys.addaudithook(reject_sockets)
"""
_CLI_SCRIPT = "from mmedge.commands.main import main; main()"


def run_offline_without(blocked_modules, *arguments, script=_CLI_SCRIPT, cwd=None):
    """Run a command in a process that cannot import `blocked_modules` or open a socket."""
    source = _PRELUDE.format(blocked_modules=blocked_modules) + script
    process = subprocess.run(
        [sys.executable, "-c", source, *arguments], capture_output=True, text=True, cwd=cwd
    )
    assert process.returncode == 0, process.stderr
    return process
