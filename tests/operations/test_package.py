"""The archive of `./run package`, unpacked far from the environment that built it."""

import mmap
import os
import re
import ssl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import support.server
import yaml
from support.api import ROOT, prompt
from support.collector import Collector
from support.dense_models import dense_case
from support.parity import assert_parity
from support.server import binary, refusal, serve
from test_hub import MODEL, Hub, listen, read_files

GLIBC = r"(/usr)?/lib[^ ]*/(ld-linux[-\w]*|lib(c|m|dl|rt|pthread|resolv|nss_\w+))\.so\.\d"


@pytest.fixture(scope="module")
def archive():
    # Not pytest's folders, which would keep gigabytes from the last three runs.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "tools" / "package.py", "--level=0", binary(), folder]
        yield Path(subprocess.check_output(command, text=True).strip())


@pytest.fixture(scope="module")
def unpacked(archive):
    folder = archive.parent.resolve() / "some where"
    with tarfile.open(archive, "r|gz", bufsize=1 << 16) as contents:
        contents.extractall(folder, filter="data")
    return folder


@pytest.fixture
def packaged_binary(unpacked, tmp_path, monkeypatch):
    """Makes `serve` start it, through a link as from a folder on the PATH."""
    link = tmp_path / "loraplex"
    link.symlink_to(unpacked / "bin" / "loraplex")
    monkeypatch.setattr(support.server, "binary", lambda _program=None: link)


def test_serves_with_no_variables_and_no_library_but_its_own_and_glibc(unpacked, packaged_binary):
    case = dense_case("mistral")
    # The reference back end makes MKL open its kernels.
    flags = {"adapter_dir": case.adapter_dir, "dtype": "float32", "backend": "reference"}
    with serve(case.model, dict.fromkeys(os.environ), **flags) as server:
        assert_parity(server, case)
        process = Path(f"/proc/{server.process.popen.pid}")
        assert (process / "environ").read_bytes() == b""
        code = set(re.findall(r" r-xp .*? (/.*)", (process / "maps").read_text()))
    own = {path for path in code if Path(path).is_relative_to(unpacked)}
    assert [path for path in code - own if not re.fullmatch(GLIBC, path)] == []
    for name in ["bin/loraplex", "libtorch_cpu", r"libstdc\+\+", "libmkl_(def|mc3|avx)"]:
        assert any(re.search(name, path) for path in own), name


def test_holds_the_mkl_kernels_of_other_processors_too(unpacked):
    core = next(unpacked.glob("lib/libmkl_core.so.*")).read_bytes()
    named = {name.decode() for name in re.findall(rb"libmkl_\w+\.so\.\d", core)}
    # LibTorch links one threading layer, so MKL opens none.
    kernels = {name for name in named if not re.search("thread|sequential", name)}
    assert len(kernels) > 5
    assert kernels <= {path.name for path in (unpacked / "lib").iterdir()}


def test_nothing_names_the_build_environment(unpacked):
    prefix = os.fsencode(os.environ["CONDA_PREFIX"])
    assert prefix in binary().read_bytes()
    for path in unpacked.rglob("*"):
        if path.is_symlink():
            assert path.resolve(strict=True).is_relative_to(unpacked)
        elif path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                assert data.find(prefix) < 0, path


def bench_error(url):
    command = [support.server.binary(), "bench", f"--url={url}"]
    return subprocess.run(command, env={}, capture_output=True, text=True).stderr


def new_certificate(folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-subj", f"/CN={folder.name}", "-keyout", key, "-out", certificate],
        check=True,
    )
    return certificate, key


def test_https_trusts_the_authorities_in_the_archive(unpacked, packaged_binary, tmp_path):
    authorities = unpacked / "ssl" / "cacert.pem"
    assert ssl.create_default_context(cafile=authorities).cert_store_stats()["x509_ca"] > 100

    certificate, key = new_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = Hub(read_files(dense_case("mistral").model), tmp_path / "home")
    with (
        listen(hub.answer, tls) as hub.url,
        listen(hub.answer_from_storage, tls) as hub.storage_url,
    ):
        env = dict.fromkeys(os.environ) | hub.env()
        assert "certificate" in refusal(MODEL, env)
        assert "certificate" in bench_error(hub.url)
        authorities.write_text(authorities.read_text() + certificate.read_text())
        assert "401" in bench_error(hub.url)
        with serve(MODEL, env) as server:
            assert len(server.generate(prompt([1, 2]))[0].token_ids) == 6


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_traces_trust_the_authorities_in_the_archive(unpacked, packaged_binary, tmp_path, protocol):
    tls, authorities = new_certificate(tmp_path), unpacked / "ssl" / "cacert.pem"
    env = dict.fromkeys(os.environ)
    env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Collector(tls=tls) as collector:
        url = f"https://{collector.grpc_address}" if protocol == "grpc" else collector.http_url
        # gRPC tries again until the timeout.
        impatient = env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1s"}
        with serve(dense_case("mistral").model, impatient, otlp_endpoint=url) as server:
            server.generate(prompt([1, 2]))
            server.process.wait_for_log("spans may be lost")
        assert not collector.spans
        authorities.write_text(authorities.read_text() + tls[0].read_text())
        with serve(dense_case("mistral").model, env, otlp_endpoint=url) as server:
            server.generate(prompt([1, 2]))
    assert {span.name for span in collector.spans} == {"Generate", "queue", "prefill", "decode"}


@pytest.mark.parametrize(
    ("package", "phrase"),
    [
        ("mkl", "Intel Simplified Software License"),
        ("libtorch", "Redistribution and use"),
        ("openssl", "Apache License"),
        ("xgrammar", "Apache License"),
        ("libstdcxx", "RUNTIME LIBRARY EXCEPTION"),
        ("libopentelemetry-cpp", "Apache License"),
        ("nlohmann_json", "Permission is hereby granted"),
    ],
)
def test_holds_the_licences(unpacked, package, phrase):
    assert f"\n{package} " in (unpacked / "licenses" / "README").read_text()
    files = [path for path in (unpacked / "licenses" / package).rglob("*") if path.is_file()]
    assert any(phrase.encode() in path.read_bytes() for path in files)


def test_the_dockerfile_fits_the_archive_and_the_chart(archive, unpacked):
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    folder = re.search(rf"^ADD {re.escape(archive.name)} (\S+)", dockerfile, re.MULTILINE)[1]
    entry_point = Path(re.search(r'^ENTRYPOINT \["(.*)"\]', dockerfile, re.MULTILINE)[1])
    assert (unpacked / entry_point.relative_to(folder)).stat().st_mode & 0o777 == 0o755
    values = yaml.safe_load((ROOT / "deploy" / "helm" / "loraplex" / "values.yaml").read_text())
    assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**values["podSecurityContext"]) in dockerfile
