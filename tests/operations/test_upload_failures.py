"""Uploads beside kills, a full disk, and nodes that share no files."""

import functools
import itertools
import json
import random
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
from support.api import adapters_pb, fails_with, prompt, random_tokens
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, save_checkpoint
from support.cluster import leader_address
from support.parity import Case
from support.server import Process, Server, refusal, scratch_folder, wait_until
from support.tenants import entry, key_of, write_tenants
from support.uploads import (
    PausedPush,
    SmallDisk,
    bytes_in,
    delete,
    messages_of,
    push,
    put,
    versions_in,
)
from support.web import ANY_PORT, http_client

Code = grpc.StatusCode
TOKENS = random_tokens(9)
FLAGS = {"dtype": "float32", "threads": 1, "kv_cache_bytes": "4MiB", "prefix_cache": "false"}
IDS = ["run/0", "run/1", "run/2", "run/3"]
PUSHES, KILLS = 200, 5


@pytest.fixture(scope="module")
def case():
    case = Case(save_checkpoint(scratch_folder()))
    # They are large enough that a leak of each version would show in the server's memory.
    for name in "abcde":
        case.add(name, r=128)
    return case


@pytest.fixture(scope="module")
def start(case):
    @contextmanager
    def start(env=None, **flags):
        """The test may kill this server."""
        with Process(case.model, env, **FLAGS | flags) as process:
            server = Server(process)
            with server.channel:
                yield server

    return start


def ask(server, name):
    output = server.generate(prompt(TOKENS, name))[0]
    return output.adapter_digest, list(output.logprobs)


def kill(server):
    server.process.popen.kill()
    server.process.popen.wait()


def resident_bytes(server):
    status = Path(f"/proc/{server.process.popen.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10


def open_files(server):
    return len(list(Path(f"/proc/{server.process.popen.pid}/fd").iterdir()))


@contextmanager
def traffic(server, answers):
    """Every request must get the answer of the version that it names. Yields a list of them."""
    stop, served = threading.Event(), []

    def keep_asking():
        for name in itertools.cycle(IDS):
            digest, logprobs = ask(server, name)
            assert logprobs == answers[digest]
            served.append(digest)
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield served
        finally:
            stop.set()
        asking.result()


def test_200_pushes_during_traffic_with_kills_and_a_full_disk(start, case):
    folders = [case.adapter_dir / name for name in case.adapters]
    size = (folders[0] / ADAPTER_WEIGHTS).stat().st_size
    choose = random.Random(0).choice
    with ExitStack() as stack:
        disk = stack.enter_context(SmallDisk("128m"))
        upload_dir = disk.folder / "uploads"
        # This replica is never killed. It has room for two of the four, so it keeps reading them.
        steady = stack.enter_context(
            start(
                upload_dir=upload_dir,
                adapter_dir=case.adapter_dir,
                adapter_cache_bytes=size * 5 // 2,
            )
        )
        answers = dict(ask(steady, name) for name in case.adapters)
        acknowledged = {name: push(steady, name, folders[0]).digest for name in IDS}
        flat_disk = bytes_in(upload_dir)

        def assert_settles(server):
            for name, digest in acknowledged.items():
                assert ask(server, name) == (digest, answers[digest])
            wait_until(lambda: all(ask(steady, n)[0] == d for n, d in acknowledged.items()), 10)
            wait_until(lambda: bytes_in(upload_dir) == flat_disk, 10)

        served = stack.enter_context(traffic(steady, answers))
        memory, files = [], []
        for life in range(KILLS):
            with start(upload_dir=upload_dir, http_address=ANY_PORT) as server:
                assert_settles(server)
                with http_client(server.process) as client, traffic(server, answers):
                    for index in range(PUSHES // KILLS):
                        name, folder = choose(IDS), choose(folders)
                        if index % 2:
                            acknowledged[name] = put(client, name, folder).json()["digest"]
                        else:
                            acknowledged[name] = push(server, name, folder).digest
                        assert ask(server, name)[0] == acknowledged[name]
                    assert_settles(server)
                    with disk.full(server, spare_bytes=size * life // KILLS):
                        with fails_with(Code.RESOURCE_EXHAUSTED, "disk for uploads is full"):
                            push(server, IDS[0], folders[1])
                        assert put(client, IDS[0], folders[1]).status_code == 507
                assert_settles(server)
                memory.append((resident_bytes(steady), resident_bytes(server)))
                files.append(open_files(steady))

                # One kill follows an answer at once, with another upload at a different point.
                messages = messages_of(IDS[0], choose(folders))
                PausedPush(server, messages, held_back=1 + len(messages) * life // KILLS)
                wait_until(lambda: bytes_in(upload_dir) > flat_disk)
                acknowledged[IDS[1]] = push(server, IDS[1], choose(folders)).digest
                kill(server)

        # The steady replica clears up after the last kill, before any restart.
        wait_until(lambda: bytes_in(upload_dir) == flat_disk, 10)
        with start(upload_dir=upload_dir) as server:
            assert_settles(server)
            fresh = resident_bytes(server)
        print(f"{disk.is_tmpfs=} {size=} {flat_disk=} {len(served)=} {fresh=} {memory=} {files=}")
        assert len(served) > PUSHES and set(served) == set(answers)
        # Keeping each version would take 40 times an adapter's size in each life.
        assert all(steady - memory[0][0] < 10 * size for steady, _ in memory)
        assert all(server - fresh < 10 * size for _, server in memory)
        assert max(files) - files[0] < 8


def test_a_kill_at_any_moment_leaves_the_old_version_or_the_new(start, case, tmp_path):
    with start(upload_dir=tmp_path) as server:
        digests = {name: push(server, "x", case.adapter_dir / name).digest for name in "abc"}
    names, moments = itertools.cycle("abc"), random.Random(0)
    acknowledged = arriving = "c"
    for _ in range(4):
        with start(upload_dir=tmp_path) as server:
            assert len(versions_in(tmp_path)) == 1
            assert ask(server, "x")[0] in (digests[acknowledged], digests[arriving])
            push(server, "x", case.adapter_dir / (acknowledged := next(names)))
            killer = threading.Timer(moments.uniform(0, 0.2), kill, [server])
            killer.start()
            with fails_with(Code.UNAVAILABLE):
                for arriving in names:
                    push(server, "x", case.adapter_dir / arriving)
                    acknowledged = arriving
            killer.join()


def test_a_delete_works_on_a_full_disk_and_frees_it(start, case):
    with SmallDisk("16m") as disk, start(upload_dir=disk.folder / "uploads") as server:
        push(server, "x", case.adapter_dir / "a")
        with disk.full(server, spare_bytes=0):
            with fails_with(Code.RESOURCE_EXHAUSTED, "disk for uploads is full"):
                push(server, "y", case.adapter_dir / "b")
            delete(server, "x")
            wait_until(lambda: not versions_in(disk.folder / "uploads"), 10)


def test_a_damaged_version_harms_no_other(start, case, tmp_path):
    with start(upload_dir=tmp_path) as server:
        push(server, "damaged", case.adapter_dir / "a")
        (record,) = tmp_path.glob("versions/*/loraplex-upload.json")
        digest = push(server, "whole", case.adapter_dir / "b").digest
    record.write_text("{}")
    with start(upload_dir=tmp_path) as server:
        assert f"{record.parent.name} is ignored" in server.process.log
        assert list(server.list_adapters()) == ["whole"]
        assert ask(server, "whole")[0] == digest
    assert record.exists()

    # A failure to open the record may pass, so its version may not be taken for lost.
    record.unlink()
    record.symlink_to(record.name)
    assert f"the version {record.parent.name}" in refusal(case.model, upload_dir=tmp_path, **FLAGS)


def test_a_tenant_stores_at_most_10000_uploads_however_small(start, case, tmp_path):
    upload_dir, key, folder = tmp_path / "uploads", key_of("acme"), case.adapter_dir / "a"
    for part in ("versions", "current"):
        (upload_dir / part).mkdir(parents=True)
    (upload_dir / "format.json").write_text('{"version": 1}')
    record = {"tenant": "acme", "expert_layout": "auto", "bytes": 1, "digest": "0", "rank": 1}
    for number in range(1, 10_000):
        version = upload_dir / "versions" / f"{number:016x}"
        version.mkdir()
        (version / "loraplex-upload.json").write_text(json.dumps(record | {"id": str(number)}))
        (upload_dir / "current" / version.name).touch()
    tenants = {"acme": entry("acme", upload=["*"], upload_bytes="1GiB")}
    tenants_file = write_tenants(tmp_path / "tenants.json", tenants)
    with start(upload_dir=upload_dir, tenants_file=tenants_file) as server:
        push(server, "last", folder, key)
        with fails_with(Code.RESOURCE_EXHAUSTED, "more than 10000"):
            push(server, "one more", folder, key)
        push(server, "last", folder, key)
        delete(server, "1", key)
        push(server, "one more", folder, key)


def test_without_a_folder_uploads_leave_open_files_for_requests(start, case):
    with start() as server:
        limit = 2 * (open_files(server) + 20)
        resource.prlimit(server.process.popen.pid, resource.RLIMIT_NOFILE, (limit, limit))
        with fails_with(Code.UNAVAILABLE, "half of the open files"):
            for number in range(20):
                push(server, str(number), case.adapter_dir / "a")
        assert ask(server, "0")[0]
        for name in "01":
            delete(server, name)
        push(server, "again", case.adapter_dir / "a")


def test_without_a_folder_nothing_outlasts_the_process(start, case, tmp_path):
    size = (case.adapter_dir / "a" / ADAPTER_WEIGHTS).stat().st_size
    env = {"TMPDIR": tmp_path}
    with start(env, adapter_cache_bytes=size * 3 // 2) as server:
        digests = {name: push(server, name, case.adapter_dir / name).digest for name in "abc"}
        digests["a"] = push(server, "a", case.adapter_dir / "d").digest
        delete(server, "c")
        with start(env):
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        # Each has been evicted, so it is read again.
        assert [ask(server, name)[0] for name in "ba"] == [digests["b"], digests["a"]]
        kill(server)
    assert all(path.is_symlink() for path in tmp_path.glob("*/*"))

    with start(env) as server:
        assert not list(tmp_path.iterdir()) and not server.list_adapters()
        push(server, "a", case.adapter_dir / "a")
    assert not list(tmp_path.iterdir())


def test_a_worker_gets_files_that_it_cannot_see(case, tmp_path):
    size = (case.adapter_dir / "a" / ADAPTER_WEIGHTS).stat().st_size
    # Only the leader can read its scratch folders, and the worker's does not exist yet.
    workers_tmp = tmp_path / "worker"
    with leader_address() as address:
        flags = FLAGS | {"nodes": 2, "tensor_parallel": 2, "leader_address": address}
        flags |= {"adapter_dir": case.adapter_dir, "adapter_cache_bytes": 3 * size}
        node = functools.partial(Process, case.model, shutdown_grace="0s", **flags)
        with node(node_rank=0) as leader, node({"TMPDIR": workers_tmp}, node_rank=1):
            server = Server(leader)
            with fails_with(Code.UNAVAILABLE, "node 1", "TMPDIR"):
                push(server, "x", case.adapter_dir / "a")
            workers_tmp.mkdir()
            push(server, "x", case.adapter_dir / "a")
            first = ask(server, "x")
            with fails_with(Code.INVALID_ARGUMENT, ADAPTER_CONFIG):
                push(server, "x", {ADAPTER_CONFIG: b"{", ADAPTER_WEIGHTS: b"."})
            others = {name: ask(server, name) for name in case.adapters}
            assert server.list_adapters()["x"].tier == adapters_pb.TIER_DISK
            assert ask(server, "x") == first == others["a"]
            assert not list(workers_tmp.iterdir())
