"""The preload script in deploy/dask.yaml, on TLS streams over local socket pairs."""

import asyncio
import socket

import pytest
import yaml
from distributed import Security
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError


async def connect_streams(security):
    server, client = map(IOStream, socket.socketpair())
    return await asyncio.gather(
        server.start_tls(True, security.get_listen_args("scheduler")["ssl_context"]),
        client.start_tls(False, security.get_connection_args("worker")["ssl_context"]),
    )


def test_a_write_to_a_closed_peer_does_not_close_another_stream(certificates, monkeypatch):
    config = yaml.safe_load(certificates.read_text())["distributed"]
    tls = config["comm"]["tls"]
    keys = {
        f"tls_{role}_{part}": tls[role][part]
        for role in ("scheduler", "worker")
        for part in ("cert", "key")
    }
    security = Security(require_encryption=True, tls_ca_file=tls["ca-file"], **keys)
    monkeypatch.setattr(SSLIOStream, "close_fd", SSLIOStream.close_fd)  # Restored after the test.
    exec(config["scheduler"]["preload"][0], {})

    async def exchange():
        healthy, healthy_peer = await connect_streams(security)
        broken, broken_peer = await connect_streams(security)
        broken_peer.close()
        write = broken.write(b"lost")
        read = healthy.read_bytes(4)
        with pytest.raises(StreamClosedError):
            await write
        await healthy_peer.write(b"ping")
        received = await read
        healthy.close()
        healthy_peer.close()
        return received

    assert asyncio.run(exchange()) == b"ping"
