"""`hf://` against the real hub, with one small model, and with a cache that huggingface_hub itself has filled."""

import json
import select
import socket
import socketserver
import threading

import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = f"hf://{MODEL}"


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTPS proxy that counts all that the hub and its CDN send, certificates and headers too."""

    def handle(self):
        host, port = self.rfile.readline().split()[1].decode().rsplit(":", 1)
        while self.rfile.readline().strip():
            pass
        with socket.create_connection((host, int(port))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            try:
                self.relay(server)
            except ConnectionError:
                return

    def relay(self, server):
        while True:
            sender = select.select([server, self.connection], [], [])[0][0]
            chunk = sender.recv(1 << 16)
            if not chunk:
                return
            if sender is server:
                self.server.received.append(len(chunk))
                self.connection.sendall(chunk)
            else:
                server.sendall(chunk)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        server.received = []
        address = f"http://127.0.0.1:{server.server_address[1]}"
        server.variables = {"HTTPS_PROXY": address, "https_proxy": address, "NO_PROXY": "", "no_proxy": ""}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A hub cache with the model's weights, config and tokenizer."""
    folder = tmp_path_factory.mktemp("hub")
    snapshot_download(MODEL, cache_dir=folder, allow_patterns=["model.safetensors", "*.json", "merges.txt"])
    return folder


@pytest.fixture(scope="module")
def weights(cache):
    return cache / hf_hub_download(MODEL, "model.safetensors", cache_dir=cache, local_files_only=True)


def assert_same_tensors(written, downloaded):
    found = load_file(written)
    expected = load_file(downloaded)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_inspect_reads_under_a_hundredth_of_the_model(cli, proxy, weights, tmp_path):
    report = cli("inspect", URL, "--json", env=proxy.variables | {"HF_HUB_CACHE": str(tmp_path)})
    assert len(json.loads(report.stdout)["tensors"]) == len(load_file(weights))
    received = sum(proxy.received)
    print(f"inspect received {received} of {weights.stat().st_size} bytes")
    assert 0 < received < weights.stat().st_size / 100


def test_convert_gives_the_downloaded_tensors(cli, weights, tmp_path):
    cli("convert", URL, tmp_path / "out", env={"HF_HUB_CACHE": str(tmp_path / "empty")})
    assert_same_tensors(tmp_path / "out/model.safetensors", weights)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == weights.with_name("tokenizer.json").read_bytes()


@pytest.mark.parametrize(("offline", "most_bytes"), [("0", 100_000), ("1", 0)])
def test_what_huggingface_hub_has_cached_is_not_fetched(cli, proxy, cache, weights, tmp_path, offline, most_bytes):
    variables = proxy.variables | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": offline}
    result = cli("convert", URL, tmp_path / "out", env=variables)
    assert_same_tensors(tmp_path / "out/model.safetensors", weights)
    assert sum(proxy.received) <= most_bytes
    # The listing that huggingface_hub recorded was understood.
    assert "only the files" not in result.stderr
