"""Runs on the emulated host. Joins each serial port after the first argument to the daemon's socket."""

import os
import select
import socket
import sys
import threading


def relay(port: int) -> None:
    # The daemon may close an idle connection, so each is opened by a request.
    while request := os.read(port, 32768):
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(sys.argv[1])
            daemon.sendall(request)
            while True:
                if select.select([port, daemon.fileno()], [], [])[0] == [port]:
                    daemon.sendall(os.read(port, 32768))
                elif reply := daemon.recv(32768):
                    while reply:
                        reply = reply[os.write(port, reply) :]
                else:
                    break


for path in sys.argv[2:]:
    threading.Thread(target=relay, args=[os.open(path, os.O_RDWR)]).start()
