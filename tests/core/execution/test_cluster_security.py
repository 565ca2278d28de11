"""Scheduler addresses and listening sockets. Only servers started here are contacted."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dask
import distributed
import psutil
import pytest
from ruamel.yaml import YAML

import harness
from harness import BadInput
from harness.execution.dask_address import validate_scheduler_address
from harness.execution.dask_executor import _start_local_cluster
from support.project import ROOT

MANUAL = (ROOT / "docs/scale.md").read_text("utf-8")
REMOTE_HOSTS = [
    *("192.0.2.1", "3221225985", "0xc0.0.2.1", "[2001:db8::1]", "[::ffff:192.0.2.1]"),
    *("node.invalid", "127.0.0.1.invalid", "localhost.invalid", "127.0.0.1@node.invalid"),
    *("0.0.0.0", "[::]", ""),
]


@pytest.fixture
def forbid_network(monkeypatch):
    """Fail on a DNS query or a Dask client, so that a broken check contacts no host."""
    getaddrinfo = socket.getaddrinfo

    def parse_numeric_host(*arguments, flags=0):
        assert flags & socket.AI_NUMERICHOST
        return getaddrinfo(*arguments, flags=flags)

    monkeypatch.setattr(socket, "getaddrinfo", parse_numeric_host)
    monkeypatch.setattr(distributed, "Client", lambda *_, **__: pytest.fail("connected"))


@pytest.mark.parametrize("prefix", ["", "tcp://", "ws://", "ucx://"])
def test_only_loopback_is_accepted_without_tls(forbid_network, prefix):
    for host in ("127.0.0.1", "127.8.9.1", "127.1", "LocalHost", "[::1]", "[::ffff:127.0.0.1]"):
        validate_scheduler_address(f"{prefix}{host}:8786")
    for host in REMOTE_HOSTS:
        with pytest.raises(BadInput, match="neither loopback nor TLS"):
            validate_scheduler_address(f"{prefix}{host}:8786")


@pytest.mark.parametrize(
    "address",
    [
        *("localhost", "::1:8786", "localhost:http", "TLS://node.invalid:1"),
        *("tls://tcp://node.invalid:1", "ws://127.0.0.1:1@node.invalid:1"),
    ],
)
def test_a_malformed_address_is_rejected(forbid_network, address):
    with pytest.raises(BadInput, match="is invalid"):
        validate_scheduler_address(address)


@pytest.mark.parametrize("address", ["tls://node.invalid:1", "wss://node.invalid:1", "192.0.2.1:1"])
def test_a_tls_address_requires_certificates(forbid_network, address):
    security = distributed.Security.temporary()
    tls_settings = {
        "distributed.comm.tls.ca-file": security.tls_ca_file,
        "distributed.comm.tls.client.cert": security.tls_client_cert,
        "distributed.comm.tls.client.key": security.tls_client_key,
    }
    with dask.config.set({"distributed.comm.default-scheme": "tls"}):
        with pytest.raises(BadInput, match=r"requires .*distributed\.comm\.tls\.ca-file"):
            validate_scheduler_address(address)
        with dask.config.set(dict.fromkeys(tls_settings, "missing.pem")):  # noqa: SIM117
            with pytest.raises(BadInput, match="cannot load"):
                validate_scheduler_address(address)
        with dask.config.set(tls_settings):
            validate_scheduler_address(address)
            with pytest.raises(BadInput, match="neither loopback nor TLS"):
                validate_scheduler_address("tcp://node.invalid:1")


def test_a_run_rejects_a_remote_address_before_connecting(project, forbid_network):
    grid = project.write("grid.yaml", json.dumps(project.create_grid()))
    result = project.run_cli("run", grid, "--scheduler", "node.invalid:8786")
    assert result.exit_code == 2 and "neither loopback nor TLS" in result.stderr


def list_listening_hosts(processes):
    connections = [c for process in processes for c in process.net_connections("inet")]
    return [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN]


def test_local_workers_listen_only_on_loopback():
    with _start_local_cluster(1) as cluster:
        assert cluster.scheduler_address.startswith("tls://")
        for pid in (os.getpid(), cluster.workers[0].pid):
            assert set(list_listening_hosts([psutil.Process(pid)])) == {"127.0.0.1"}


def find_code_block(text):
    [block] = [b for b in re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL) if text in b]
    return block


@contextmanager
def start_documented_cluster(block, environment):
    """Run the block's Dask commands on a free port. Yield the address and all processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    block = re.sub(r"\bnode\d\b", "127.0.0.1", block.replace("\\\n", "")).replace("8786", port)
    *dask_commands, run_command = (shlex.split(line, comments=True) for line in block.splitlines())
    with ExitStack() as stack:
        processes = []
        for command in dask_commands:
            command = [sys.executable, "-m", *command[command.index("dask") :]]
            process = psutil.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(kill_process_tree, process)
            processes.append(process)
        with distributed.Client(run_command[-1], timeout=120) as client:
            client.wait_for_workers(1, timeout=120)
        yield run_command[-1], [p for root in processes for p in list_process_tree(root)]


def list_process_tree(process):
    return [process, *process.children(recursive=True)]


def kill_process_tree(root):
    for process in list_process_tree(root):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_the_documented_local_commands_listen_only_on_loopback(project):
    with start_documented_cluster(find_code_block("--scheduler 127"), {}) as (_, processes):
        assert set(list_listening_hosts(processes)) == {"127.0.0.1"}


def test_the_documented_tls_setup_runs_a_grid_and_requires_the_certificate(project):
    subprocess.run(["bash", "-ec", find_code_block("openssl")], check=True, capture_output=True)
    assert Path("cluster.key").stat().st_mode & 0o077 == 0
    config = find_code_block("require-encryption").replace("/PATH", str(project.directory))
    environment = {"DASK_CONFIG": str(project.write("tls.yaml", config))}
    merged_config = dask.config.merge(dask.config.config, YAML(typ="safe").load(config))
    block = find_code_block("--scheduler tls")
    with (
        dask.config.set({"distributed.comm": merged_config["distributed"]["comm"]}),
        start_documented_cluster(block, environment) as (address, processes),
    ):
        assert set(list_listening_hosts(processes)) == {"127.0.0.1"}
        rows = harness.run(
            project.create_grid(), out=project.output_directory, scheduler=address, quiet=True
        )
        assert rows["value"].tolist() == [0.9]
        untrusted_identity = distributed.Security.temporary()
        untrusted_identity.tls_ca_file = str(project.directory / "cluster.crt")
        with pytest.raises(OSError):
            distributed.Client(address, security=untrusted_identity, timeout=1)
