"""Helm, and a real Kubernetes API server on loopback. Neither reads the user's own kubeconfig."""

import functools
import json
import os
import secrets
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

import yaml

from support.api import ROOT
from support.server import TIMEOUT_SECONDS, scratch_folder, wait_until

CHART = ROOT / "deploy" / "helm" / "loraplex"
RELEASE = "demo"
NAMESPACE = "serving"

Object = dict[str, Any]

_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """It stays bound, but not listening, for the whole run, so that nothing else is given it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def self_signed(name: str) -> dict[str, str]:
    """A TLS Secret's entries. `name` is such as DNS:host or IP:127.0.0.1."""
    key = scratch_folder() / "key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -quiet"
    command += f" -subj /CN={secrets.token_hex(4)} -addext subjectAltName={name}"
    certificate = subprocess.check_output([*command.split(), "-keyout", key], text=True)
    return {"tls.crt": certificate, "tls.key": key.read_text(), "ca.crt": certificate}


def write_files(files: dict[str, str]) -> Path:
    """Lays them out as the kubelet does for a Secret or ConfigMap: each behind two links."""
    folder = scratch_folder()
    (folder / "..version").mkdir()
    (folder / "..data").symlink_to("..version")
    for name, text in files.items():
        (folder / "..version" / name).write_text(text)
        (folder / name).symlink_to(f"..data/{name}")
    return folder


def replace_files(folder: Path, files: dict[str, str]) -> None:
    """Updates what write_files made, as the kubelet does: by turning one link."""
    version = folder / f"..{secrets.token_hex(4)}"
    version.mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


@functools.cache
def _cluster() -> tuple[Path, int]:
    """The folder of the API server's files and its kubeconfig, and the port that this names."""
    port, token = reserve_port(), secrets.token_hex(16)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    files = {"kubeconfig": json.dumps(kubeconfig), "tokens": f"{token},test,test,system:masters"}
    return write_files(self_signed("IP:127.0.0.1") | files), port


def _run(tool: str, *arguments: object, text: str = "") -> subprocess.CompletedProcess[str]:
    folder, _ = _cluster()
    return subprocess.run(
        [tool, f"--kubeconfig={folder / 'kubeconfig'}", *map(str, arguments)],
        env={"HOME": str(folder), "PATH": os.environ["PATH"]},
        input=text,
        text=True,
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
    )


def helm(*arguments: object, values: Object) -> subprocess.CompletedProcess[str]:
    return _run("helm", *arguments, CHART, f"-n={NAMESPACE}", "-f=-", text=json.dumps(values))


def kubectl(*arguments: object, objects: list[Object]) -> subprocess.CompletedProcess[str]:
    return _run("kubectl", *arguments, "-f=-", text="\n".join(map(json.dumps, objects)))


def render(values: Object, release: str = RELEASE) -> list[Object]:
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    return [item for item in yaml.load_all(result.stdout, yaml.CSafeLoader) if item]


def of_kind(objects: list[Object], kind: str) -> list[Object]:
    return [item for item in objects if item["kind"] == kind]


def pod_templates(objects: list[Object]) -> dict[str, Object]:
    """By component: server, worker or load-test."""
    workloads = of_kind(objects, "Deployment") + of_kind(objects, "Job")
    pods = [workload["spec"]["template"] for workload in workloads]
    for group in of_kind(objects, "LeaderWorkerSet"):
        templates = group["spec"]["leaderWorkerTemplate"]
        pods += [templates["leaderTemplate"], templates["workerTemplate"]]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


@contextmanager
def _daemon(program: str, flags: dict[str, object]) -> Iterator[subprocess.Popen[bytes]]:
    log = scratch_folder() / "log"
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            yield process
        except BaseException:
            print(log.read_text())
            raise
        finally:
            process.kill()


@contextmanager
def api_server() -> Iterator[None]:
    """While it lasts, `kubectl` works, in a namespace that enforces Pod Security "restricted"."""
    folder, port = _cluster()
    clients, peers = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
    etcd = {
        "data-dir": scratch_folder(),
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
        "heartbeat-interval": 10,
        "election-timeout": 100,
        "unsafe-no-fsync": "true",
    }
    server = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "permit-address-sharing": "true",
        "tls-cert-file": folder / "tls.crt",
        "tls-private-key-file": folder / "tls.key",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": folder / "tls.crt",
        "service-account-signing-key-file": folder / "tls.key",
        "service-cluster-ip-range": "10.0.0.0/24",
        # No controller runs that would make the default service account.
        "disable-admission-plugins": "ServiceAccount",
        "watch-cache": "false",
    }
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(_daemon("etcd", etcd)),
            stack.enter_context(_daemon("kube-apiserver", server)),
        ]
        token = (folder / "tokens").read_text().partition(",")[0]
        tls = ssl.create_default_context(cafile=folder / "ca.crt")

        def is_ready() -> bool:
            assert [daemon.poll() for daemon in daemons] == [None, None]
            time.sleep(0.1)
            with suppress(OSError), closing(HTTPSConnection("127.0.0.1", port, context=tls)) as api:
                api.request("GET", "/readyz", headers={"Authorization": f"Bearer {token}"})
                return api.getresponse().status == 200
            return False

        wait_until(is_ready)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": NAMESPACE, "labels": labels}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        kubectl("create", objects=[namespace]).check_returncode()
        yield
