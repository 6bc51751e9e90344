import os
import signal
import traceback
import warnings

_TIMEOUT_SECONDS = 120


def run_in_child(function):
    """Call `function` in a forked child, and return the exit code: 1 if it raised."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About threads.
        child_id = os.fork()
    if not child_id:
        try:
            signal.alarm(_TIMEOUT_SECONDS)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
