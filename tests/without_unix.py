"""Make this process, and each one that it starts, lack what Windows lacks. Tests import it as ``sitecustomize``."""

import multiprocessing
import multiprocessing.popen_spawn_posix  # the standard library's own way to start processes must go on working
import os
import signal
import subprocess  # noqa: F401
import sys

for name in ("resource", "fcntl", "termios", "grp", "pwd"):
    sys.modules[name] = None
for name in ("fork", "forkpty", "killpg", "getpgid", "setsid", "sched_getaffinity", "wait4", "getloadavg"):
    delattr(os, name)
for name in ("SIGUSR1", "SIGUSR2", "SIGKILL", "SIGHUP", "SIGALRM", "sigwaitinfo", "alarm"):
    delattr(signal, name)
del multiprocessing.context._concrete_contexts["fork"], multiprocessing.context._concrete_contexts["forkserver"]
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
os.environ.setdefault("USERNAME", "physicist")
