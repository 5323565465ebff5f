#!/opt/coral/python -IS
"""The agent's `coral` command. The supervisor, which is already running, does the work."""

import _socket
import marshal
import posix
import sys


def main() -> int:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect("\0coral")  # paths.AGENT_SOCKET, which would cost three imports.
    try:
        folder = posix.getcwd()
    except FileNotFoundError:  # A checkout can remove the folder that the shell is in.
        folder = "/"
    connection.sendall(marshal.dumps((folder, sys.argv[1:])))
    with open(connection.fileno(), "rb", closefd=False) as replies:
        while isinstance(reply := marshal.load(replies), tuple):
            stream = (sys.stderr if reply[0] else sys.stdout).buffer
            stream.write(reply[1])
            stream.flush()
    return int(reply)


if __name__ == "__main__":
    try:
        posix._exit(main())
    except BrokenPipeError:
        posix._exit(141)
    except KeyboardInterrupt:
        posix._exit(130)
