"""Runs a pod of the chart as a process, with its own arguments, variables, volumes and probes."""

import os
import re
from pathlib import Path

import grpc

from support.kubernetes import Object, of_kind, reserve_port, write_files
from support.server import TIMEOUT_SECONDS, Process, scratch_folder, wait_until

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# A serialized grpc.health.v1.HealthCheckResponse.
_SERVING = b"\x08\x01"


class Pod:
    """Mount paths become temporary folders, and each declared port a free one on loopback."""

    def __init__(
        self,
        template: Object,
        objects: list[Object],
        secrets: dict[str, dict[str, str]],
        claims: dict[str, Path],
    ) -> None:
        (self.container,) = template["spec"]["containers"]
        self._secrets = secrets
        self._ports = {
            port["containerPort"]: reserve_port() for port in self.container.get("ports", [])
        }
        maps = {item["metadata"]["name"]: item["data"] for item in of_kind(objects, "ConfigMap")}

        def folder(volume: Object) -> Path:
            match volume:
                case {"secret": {"secretName": name, "items": items}}:
                    return write_files({item["path"]: secrets[name][item["key"]] for item in items})
                case {"configMap": {"name": name}}:
                    return write_files(maps[name])
                case {"persistentVolumeClaim": {"claimName": name}}:
                    return claims[name]
            assert "emptyDir" in volume
            return scratch_folder()

        volumes = {volume["name"]: folder(volume) for volume in template["spec"].get("volumes", [])}
        self._mounts = {
            mount["mountPath"]: volumes[mount["name"]]
            for mount in self.container.get("volumeMounts", [])
        }

    def _localized(self, value: str) -> str:
        if listener := re.fullmatch(r"0\.0\.0\.0:(\d+)", value):
            return f"127.0.0.1:{self._ports[int(listener[1])]}"
        if not value.startswith("/"):
            return value
        (mount,) = [path for path in self._mounts if Path(value).is_relative_to(path)]
        return str(self._mounts[mount] / Path(value).relative_to(mount))

    def _variable(self, item: Object) -> str:
        if "value" in item:
            return self._localized(item["value"])
        source = item["valueFrom"]["secretKeyRef"]
        return self._secrets[source["name"]][source["key"]]

    def flags(self, subcommand: str) -> dict[str, str]:
        assert self.container["args"][0] == subcommand
        pairs = [
            argument.removeprefix("--").partition("=") for argument in self.container["args"][1:]
        ]
        return {name: self._localized(value if equals else "true") for name, equals, value in pairs}

    def start(self, **variables: str) -> Process:
        """With no variables but the pod's own and these, which a controller would add."""
        own = {item["name"]: self._variable(item) for item in self.container["env"]}
        self.process = Process(
            env=dict.fromkeys(os.environ) | own | variables, **self.flags("serve")
        )
        return self.process

    def port(self, name: str) -> int:
        (port,) = [port for port in self.container["ports"] if port["name"] == name]
        return self._ports[port["containerPort"]]

    def passes(self, probe: str) -> bool:
        """As the kubelet asks: on a new plaintext connection, with no key."""
        target = self.container[f"{probe}Probe"]["grpc"]
        service = target["service"].encode()
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"127.0.0.1:{self._ports[target['port']]}", options) as channel:
            request = b"\x0a" + bytes([len(service)]) + service
            try:
                return channel.unary_unary(_HEALTH_CHECK)(request, TIMEOUT_SECONDS) == _SERVING
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error
                return False

    def wait_for(self, probe: str) -> None:
        wait_until(lambda: self.process.popen.poll() is not None or self.passes(probe))
        assert self.passes(probe), self.process.log
