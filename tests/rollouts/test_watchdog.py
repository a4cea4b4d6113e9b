"""A frozen process is killed, and one that is only idle or suspended is not."""

import signal
import subprocess
import sys
import time

from lit_rl.rollouts import watchdog

PROGRAM = """
import runpy, sys, threading
dog = runpy.run_path(sys.argv[1])["Watchdog"](0.3, "frozen")
print(flush=True)
input()
print("alive", flush=True)
threading.Thread(target=eval, args=("9**9**9", {})).start()
"""


def test_a_frozen_process_is_killed_with_the_cause():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-S", "-c", PROGRAM, watchdog.__file__], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            for number in (signal.SIGSTOP, signal.SIGCONT) if sys.platform == "linux" else ():
                process.send_signal(number)
                time.sleep(0.4)
            assert process.communicate("\n", timeout=20) == ("alive\n", "frozen\n")
            assert process.returncode == -signal.SIGKILL
        finally:
            process.kill()
