"""Things that listen on the rig's network in place of a phone: a link that breaks, and a phone that wants a key."""

import socket
import struct
import threading
from contextlib import suppress


class Listener:
    def __init__(self, rig):
        self.server = socket.create_server(("127.0.0.1", next(rig.ports)))
        self.serial = f"127.0.0.1:{self.server.getsockname()[1]}"
        self.closed = threading.Event()
        rig.callback(self.close)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self.guarded, args=[self.server.accept()[0]], daemon=True).start()

    def guarded(self, client):
        with client, suppress(OSError):
            self.serve(client)

    def close(self):
        self.closed.set()
        with self.server, suppress(OSError):
            self.server.shutdown(socket.SHUT_RDWR)


class Link(Listener):
    """A cable to a phone. Once `after` bytes have gone to the phone, it fails once: "drop", "stall" or "unplug"."""

    def __init__(self, rig, phone, after=None, fault="drop", slow_while=lambda: False):
        self.phone, self.after, self.fault, self.slow_while = phone, after, fault, slow_while
        self.sent, self.failed, self.unplugged = 0, False, False
        super().__init__(rig)

    def serve(self, client):
        if self.unplugged:
            return
        with socket.create_connection(("127.0.0.1", self.phone.port)) as phone:
            for end in (client, phone):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.relay_back, args=[phone, client], daemon=True).start()
            while data := client.recv(1 << 16):
                self.sent += len(data)
                if self.after is not None and self.sent > self.after and not self.failed:
                    self.failed, self.unplugged = True, self.fault == "unplug"
                    if self.fault == "stall":
                        self.closed.wait()
                    break
                if len(data) > 4096 and self.slow_while():
                    self.closed.wait(0.15)
                phone.sendall(data)
            phone.shutdown(socket.SHUT_RDWR)

    def relay_back(self, phone, client):
        with suppress(OSError):
            while data := phone.recv(1 << 16):
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


class LockedPhone(Listener):
    """Turns down every key and never answers the question on its screen. Debian's adbd can't ask for one."""

    HEADER = struct.Struct("<4sIIIII")
    TOKEN, SIGNATURE = 1, 2

    def serve(self, client):
        while header := client.recv(self.HEADER.size, socket.MSG_WAITALL):
            command, kind, _, size, _, _ = self.HEADER.unpack(header)
            client.recv(size, socket.MSG_WAITALL)
            if command == b"CNXN" or (command, kind) == (b"AUTH", self.SIGNATURE):
                token, magic = bytes(range(20)), int.from_bytes(b"AUTH", "little") ^ 0xFFFFFFFF
                client.sendall(self.HEADER.pack(b"AUTH", self.TOKEN, 0, len(token), sum(token), magic) + token)
