"""A child for test_ipc.py. Its argument says what it does."""

import logging
import os
import sys
import threading

from atomlike import ipc

if __name__ == "__main__":
    task, parent = ipc.connect(str | int, bytes)
    if isinstance(task, int):
        parent.send(str(task))
    if task == "fail":
        parent.send("last words")
        parent.exit(3)
    if task == "describe":
        parent.send(f"{logging.getLogger('atomlike').level} {os.environ['GIVEN']} {sys.path[:9]}")
    if task == "linger":
        parent.on_parent_exit = lambda: parent.send("asked to stop")
        parent.send("ready")
    if task == "flood":
        parent.send("x" * 5000)
    if task == "lose a thread":
        threading.Thread(target=lambda: 1 / 0).start()
    if task == "nest":
        grandchild = ipc.Child("tests.ipc_child", "linger", str)
        grandchild.receive()
        parent.send(str(grandchild.process.pid))
    while True:
        parent.send(str(len(parent.receive())))
