"""The gateway's connections to the SuperLink, and its notices from the ServerApp."""

import asyncio
import ssl
from contextlib import suppress

import pytest

from fl5g_coordinator.gateway import upstream
from fl5g_coordinator.gateway.upstream import Unreachable, Upstream
from fl5g_coordinator.link.notices import GatewayNotices, ServerAppNotices
from fl5g_coordinator.link.superlink import HOST, LoopbackTls
from fl5g_shared.net import Address

MODEL = bytes(range(256)) * 4096
REPLIES = {
    b"/model": b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(MODEL), MODEL),
    b"/closing": b"HTTP/1.1 401 No\r\nconnection: close\r\ncontent-type: a/b\r\ncontent-length: 2\r\n\r\nno",
    b"/cut": b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf",
    b"/dropped": b"",
    b"/silent": b"",
}


def post_all(folder, *batches):
    """Post each batch of paths at once. Gives every reply or error, and the number of connections made."""
    tls, accepted = LoopbackTls(folder), []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.server_file)

    async def serve(reader, writer):
        accepted.append(writer)
        path = b"/model"
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while path in (b"/model", b"/silent"):
                path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
                writer.write(REPLIES[path])
        writer.close()

    async def main():
        server = await asyncio.start_server(serve, HOST, 0, ssl=context)
        address, client, replies = Address(*server.sockets[0].getsockname()), Upstream(tls.context), []
        for paths in batches:
            posts = (client.post(address, path, [], b"") for path in paths)
            replies += await asyncio.gather(*posts, return_exceptions=True)
        server.close()
        return replies

    return asyncio.run(main()), len(accepted)


def test_many_stations_share_a_few_connections_and_one_copy_of_a_model(tmp_path):
    replies, connections = post_all(tmp_path, ["/model"] * 50)
    assert connections <= upstream.CONNECTIONS and replies[0] == (200, None, MODEL)
    assert all(reply.body is replies[0].body for reply in replies)


def test_a_refusal_is_passed_on(tmp_path):
    replies, _ = post_all(tmp_path, ["/closing"], ["/closing"])
    assert replies == [(401, "a/b", b"no")] * 2


@pytest.mark.parametrize("path", ["/cut", "/dropped", "/silent"])
def test_a_connection_that_failed_is_not_used_again(tmp_path, monkeypatch, path):
    monkeypatch.setattr(upstream, "TIMEOUT", 2)
    (failed, after), connections = post_all(tmp_path, [path], ["/model"])
    assert isinstance(failed, Unreachable) and after.body == MODEL and connections == 2


def test_a_held_request_wakes_for_a_push_and_for_the_coordinator_s_end():
    gateway = GatewayNotices()
    server_app = ServerAppNotices(gateway.environment())

    async def main():
        now, before = asyncio.get_running_loop().time(), gateway.pushed
        assert not await gateway.wait(before, now)
        server_app.pushed()
        assert await gateway.wait(before, now + 600)
        assert await gateway.wait(before, now), "it came while the SuperLink was being asked"
        assert not await gateway.wait(gateway.pushed, now)
        asyncio.get_running_loop().call_soon(gateway.release)
        assert not await gateway.wait(gateway.pushed, now + 600)

    asyncio.run(main())
