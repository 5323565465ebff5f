"""Against loopback servers and a stub resolver only."""

import contextlib
import socket
import ssl
import subprocess

import pytest

from coral.errors import Refused
from coral.network.policy import Policy, Route
from coral.network.proxy import Proxy
from coral.network.sources import Sources
from coral.sandbox.wire import Disconnected
from tests.servers import hello, web_server
from tests.unit.test_channel import connected


def resolving_to(*addresses):
    def resolve(host, port, **_):
        resolve.asked.append(host)
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    resolve.asked = []
    return resolve


def exchange(policy, request):
    refused = []
    with (
        connected(proxy=Proxy(policy, lambda target, _: refused.append(target))) as channel,
        channel.open("proxy") as stream,
    ):
        with contextlib.suppress(Disconnected):  # A long request may be refused before its end.
            stream.write(request.encode())
        return b"".join(iter(lambda: stream.read(65536), b"")).decode(), refused


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.0.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "fe80::1",
        "::ffff:127.0.0.1",
        "64:ff9b::7f00:1",
    ],
)
def test_a_name_at_a_private_address_is_never_dialled(monkeypatch, address):
    monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("it dialled"))
    with pytest.raises(Refused, match="private"):
        Policy([], resolving_to(address)).dial(Route("site.test"), "site.test", 443)


@pytest.mark.parametrize(
    "target",
    [
        "site.test:22",
        "site.test.evil.test:443",
        "evilsub.test:443",
        "sub.test:443",
        "site.test@evil.test:443",
    ],
)
def test_an_unlisted_host_is_refused_without_a_look_up(target):
    resolve = resolving_to()
    answer, refused = exchange(
        Policy([Route("site.test"), Route("*.sub.test")], resolve), f"CONNECT {target} HTTP/1.1\r\n\r\n"
    )
    assert answer.startswith("HTTP/1.1 403") and refused == [target.rpartition("@")[2]] and not resolve.asked


def test_requests_and_tunnels_reach_a_listed_host_after_one_look_up():
    with web_server(hello) as server:
        resolve, host = resolving_to("127.0.0.1"), f"A.sub.test:{server.port}"
        policy = Policy([Route("*.sub.test", (server.port,), private=True)], resolve)
        plain = f"POST http://{host}/p?q HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\n"
        plain += "Content-Length: 2\r\n\r\nhi"
        for request in (plain, f"CONNECT {host} HTTP/1.1\r\n\r\nGET /inner HTTP/1.0\r\n\r\n"):
            assert exchange(policy, request)[0].endswith("hello")
    first, second = server.seen
    assert (first.path, first.body, first.headers["Host"], first.headers["Proxy-Authorization"]) == (
        "/p?q",
        b"hi",
        host,
        None,
    )
    assert second.path == "/inner" and len(resolve.asked) == 2


@pytest.mark.parametrize(
    "request_text",
    [
        "nonsense\r\n\r\n",
        "GET ftp://site.test/ HTTP/1.1\r\n\r\n",
        "GET http://site.test:x/ HTTP/1.1\r\n\r\n",
        "x" * 200_000,
    ],
)
def test_what_is_not_a_proxy_request_gets_400(request_text):
    assert exchange(Policy([Route("site.test")], resolving_to()), request_text)[0].startswith("HTTP/1.1 400")


def test_the_host_adds_a_sources_login_and_its_tls(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=index.test -addext subjectAltName=DNS:index.test"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate)), monkeypatch.setenv("no_proxy", "*")
    with web_server(
        lambda _: (200, {"Content-Type": "text/html"}, f"https://index.test:{server.port}/file".encode()), tls
    ) as server:
        sources = Sources()
        url = sources.add(f"https://me:p%40ss@index.test:{server.port}/simple")
        policy = Policy(sources.routes, resolving_to("127.0.0.1"))
        assert url == f"http://index.test:{server.port}/simple"
        assert exchange(policy, f"GET {url} HTTP/1.1\r\n\r\n")[0].endswith(
            f"\r\n\r\nhttp://index.test:{server.port}/file"
        )
        assert exchange(policy, f"POST {url} HTTP/1.1\r\n\r\n")[0].startswith("HTTP/1.1 403")
    assert [request.headers["Authorization"] for request in server.seen] == ["Basic bWU6cEBzcw=="]


def test_a_source_is_reached_through_the_hosts_own_proxy():
    with web_server(hello) as company_proxy:
        sources = Sources()
        url = sources.add("http://mirror.test/debian", f"http://me:pass@127.0.0.1:{company_proxy.port}")
        assert exchange(Policy(sources.routes, resolving_to()), f"GET {url} HTTP/1.1\r\n\r\n")[0].endswith(
            "hello"
        )
    assert [(r.path, r.headers["Proxy-Authorization"]) for r in company_proxy.seen] == [
        (url, "Basic bWU6cGFzcw==")
    ]
