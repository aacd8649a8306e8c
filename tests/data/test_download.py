import dataclasses
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from robustkernels import cli, models
from robustkernels.data import load_named, named
from tests.data.test_cifar import FINE, pack, write_cifar100
from tests.data.test_mnist import IMAGES, write_mnist

PUBLISHED = dict(named._PUBLISHED)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(name := self.path[1:])
        if name not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.files[name]))
        self.end_headers()
        self.wfile.write(self.server.files[name][: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path_factory, monkeypatch):
    """Stands in for every publisher, with small files."""
    folder = tmp_path_factory.mktemp("served")
    write_mnist(folder, packed=True)
    files = [*folder.glob("*.gz"), pack(write_cifar100(folder, "python"))]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in files}
        server.requests, server.cut = [], None
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, (read, source) in PUBLISHED.items():
            sums = {f: hashlib.md5(server.files.get(f, b"")).hexdigest() for f in source.checksums}
            url = f"http://127.0.0.1:{server.server_port}/"
            local = dataclasses.replace(source, url=url, checksums=sums)
            monkeypatch.setitem(named._PUBLISHED, name, (read, local))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "file", "labels"),
    [
        ("mnist", f"MNIST/raw/{IMAGES}.gz", [7, 0, 9]),
        ("fashion-mnist", f"FashionMNIST/raw/{IMAGES}.gz", [7, 0, 9]),
        ("cifar100", "cifar-100-python.tar.gz", FINE),
    ],
)
def test_a_set_is_fetched_once_with_progress(server, tmp_path, capsys, name, file, labels):
    for _ in range(2):
        assert load_named(name, tmp_path / "new", download=True).train.labels.tolist() == labels
    assert (tmp_path / "new" / file).is_file()
    assert server.requests == list(PUBLISHED[name][1].checksums)
    assert "100%" in capsys.readouterr().err


def test_nothing_is_fetched_unless_it_is_asked_for_and_missing(server, tmp_path):
    with pytest.raises(FileNotFoundError, match="pass download=True"):
        load_named("cifar100", tmp_path)
    write_cifar100(tmp_path, "binary")
    load_named("cifar100", tmp_path, download=True)
    assert server.requests == []


@pytest.mark.parametrize("fault", ["cut off", "other content", "not found"])
def test_a_failed_download_is_named_and_leaves_nothing(server, tmp_path, fault):
    name = "cifar-100-python.tar.gz"
    if fault == "cut off":
        server.cut = 100
    elif fault == "other content":
        server.files[name] = server.files[name][::-1]
    else:
        del server.files[name]
    cause = "404" if fault == "not found" else "truncated or not the published file"
    with pytest.raises(OSError, match=f"cannot download http://127.0.0.1.*{name}.*{cause}"):
        load_named("cifar100", tmp_path, download=True)
    assert list(tmp_path.iterdir()) == []


def test_a_second_try_fetches_only_the_rest(server, tmp_path):
    *_, last = PUBLISHED["mnist"][1].checksums
    content = server.files.pop(last)
    with pytest.raises(OSError, match=last):
        load_named("mnist", tmp_path, download=True)
    server.files[last], server.requests = content, []
    assert len(load_named("mnist", tmp_path, download=True).test) == 2
    assert server.requests == [last]


def test_the_command_line_downloads_when_told_to(server, tmp_path, capsys):
    models.save_checkpoint(models.SmallCNN(), model := tmp_path / "model.safetensors")
    words = ["evaluate", str(model), "--eps", "0.3", "--data", "mnist", "--data-dir", str(tmp_path)]
    assert cli.main(words) == 1 and "--download" in capsys.readouterr().err
    assert server.requests == []
    assert cli.main([*words, "--download"]) == 0
    assert len(server.requests) == 4


def test_addresses_and_checksums_are_torchvisions():
    sets = pytest.importorskip("torchvision").datasets
    for name, theirs in {"mnist": sets.MNIST, "fashion-mnist": sets.FashionMNIST}.items():
        source = PUBLISHED[name][1]
        assert source.url in theirs.mirrors and source.checksums == dict(theirs.resources)
    for name, theirs in {"cifar10": sets.CIFAR10, "cifar100": sets.CIFAR100}.items():
        source = PUBLISHED[name][1]
        assert source.url + theirs.filename == theirs.url
        assert source.checksums == {theirs.filename: theirs.tgz_md5}
