#!/opt/coral/python -IS
"""The agent's `coral` command. The supervisor, which is already running, does the work."""

import _socket
import _thread
import marshal
import posix
import sys


def pass_on_input(connection: _socket.socket) -> None:
    try:
        while data := posix.read(0, 65536):
            connection.sendall(marshal.dumps(data))
    except OSError:
        pass
    try:
        connection.sendall(marshal.dumps(b""))
    except OSError:
        pass


def main() -> int:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect("\0coral")  # paths.AGENT_SOCKET, which would cost three imports.
    try:
        folder = posix.getcwd()
    except FileNotFoundError:  # A checkout can remove the folder that the shell is in.
        folder = "/"
    name = sys.argv[0].rpartition("/")[2]  # A plugin's command is a link to this.
    connection.sendall(marshal.dumps((folder, name, sys.argv[1:])))
    if name != "coral":
        _thread.start_new_thread(pass_on_input, (connection,))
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
