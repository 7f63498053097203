"""Who may join a `listen_mesh`, and what happens to everybody else. All on loopback."""

import contextlib
import ipaddress
import logging
import os
import pickle
import random
import socket
import ssl
import struct
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pynng
import pytest
import torch
from supervisors import KEY, Processes, assert_works, family, sockets
from support import call_on_all, eventually, pids_of

import amonarch
from amonarch import WorkerLost, listen_mesh
from amonarch.cli import main
from amonarch.host import joining
from amonarch.launch import door
from amonarch.protocol import supervision, versions
from amonarch.protocol.relaying import FEWEST_RELAYED
from amonarch.transport.access import parse_address, tls_context
from amonarch.transport.link import Link


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


def listening(address="127.0.0.1:0", **options):
    return listen_mesh(address, key=KEY, device="cpu", **{"n": 2} | options)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("served")) as processes:
        opening = listening()
        workers = [processes.worker(opening.address, rank) for rank in range(2)]
        with opening as mesh:
            pids = pids_of(mesh)
            yield mesh, opening.address, workers
            assert pids_of(mesh) == pids
        assert [worker.wait() for worker in workers] == [0, 0]


def test_a_start_that_times_out_names_the_missing_ranks(processes):
    opening = listening(n=4, start_timeout=0.5)
    opening._launcher.is_queued = lambda: len(opening._launcher.guests) < 2  # stops the clock
    workers = [processes.worker(opening.address, rank) for rank in (0, 2)]
    with pytest.raises(WorkerLost, match=r"Missing ranks: 1, 3\. Start each with") as lost, opening:
        pass
    assert opening.address in str(lost.value) and KEY not in str(lost.value)
    assert "127.0.0.1, which no other host can reach" in str(lost.value)
    assert [worker.wait() for worker in workers] == [0, 0]


def _has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("host", ["tcp://127.0.0.1", "localhost", "[::1]"])
def test_a_worker_waits_for_its_controller_at_any_form_of_address(processes, host):
    if "::" in host and not _has_ipv6_loopback():
        pytest.skip("no IPv6")
    family, _, _, _, place = socket.getaddrinfo(*parse_address(f"{host}:0"))[0]
    with socket.socket(family) as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(place)
        address = f"{host}:{reserved.getsockname()[1]}"
        early = processes.worker(address, 1, first=lambda: setattr(joining, "_QUIET_WAIT", 0))
        eventually(lambda: "waiting for a controller" in early.output)
        opening = listen_mesh(address=address, key=KEY.encode(), device="cpu", n=2)
    late = processes.worker(address, env={"RANK": "0"})
    with opening as mesh:
        assert_works(mesh)
    assert [early.wait(), late.wait()] == [0, 0] and early.output.count("waiting") == 1


def test_a_port_in_use_is_passed_over_and_the_lack_of_one_is_told(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as free:
        free.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        free.bind(("127.0.0.1", 0))
        ports = [each.getsockname()[1] for each in (taken, free)]
        with pytest.raises(WorkerLost, match="no free port among the 1 of `ports`"):
            listening(n=1, ports=ports[:1]).__enter__()
        opening = listening(n=1, ports=ports)
        processes.worker(opening.address, 0)
        with opening as mesh:
            assert_works(mesh)
            connections = sockets(pids_of(mesh), psutil.CONN_ESTABLISHED)
            assert ports[1] in {each.raddr.port for each in connections}


def test_supervisors_with_several_workers_and_their_replacement(processes):
    opening, many = listening(n=FEWEST_RELAYED + 2), f"--workers={FEWEST_RELAYED}"
    few = processes.worker(opening.address, 0, "--workers=2", "--env=1:OWN=yes")
    relaying = processes.worker(opening.address, 2, many)
    with opening as mesh:
        parents = [psutil.Process(pid).ppid() for pid in pids_of(mesh)]
        assert parents == [few.pid] * 2 + [relaying.pid] * FEWEST_RELAYED
        seen = call_on_all(mesh, lambda: (os.environ.get("OWN"), os.environ["LOCAL_RANK"]))
        assert seen[:3] == [(None, "0"), ("yes", "1"), (None, "2")]
        assert opening._launcher.guests[2].line.relay and not opening._launcher.guests[0].line.relay
        short = [amonarch.distribute(torch.full((15_000,), n), mesh).sum() for n in range(20)]
        assert amonarch.fetch(short).result() == [15_000 * n for n in range(20)]
        for first, told in [(1, "asks for rank 1, which pid"), (-1, "asks for rank -1; start")]:
            rival = processes.worker(opening.address, first, many)
            assert rival.wait() == 1 and told in rival.output

        relaying.kill()
        for n in range(2, mesh.size()):
            assert isinstance(mesh.slice(n=n).status().exception(60), WorkerLost)
        successor = processes.worker(opening.address, 2, many)
        mesh.restart().result(60)
        assert_works(mesh)
    assert [few.wait(), successor.wait()] == [0, 0]


def test_a_duplicate_rank_is_refused_with_both_processes(served, processes, caplog):
    mesh, address, workers = served
    second = processes.worker(address, 1)
    assert second.wait() == 1
    for told in (second.output, caplog.text):
        assert f"pid {second.pid} on" in told and f"rank 1, which pid {workers[1].pid} on" in told
    assert_works(mesh)


@pytest.mark.parametrize("rank", [2, -1])
def test_a_rank_outside_the_mesh_is_refused(served, processes, rank):
    worker = processes.worker(served[1], rank)
    assert worker.wait() == 1 and "the mesh has ranks 0 to 1" in worker.output


def _as_python_3_99():
    versions.sys = type("sys", (), {"version_info": type("v", (), {"major": 3, "minor": 99})})


@pytest.mark.parametrize(
    ("name", "theirs", "pose"),
    [
        ("amonarch", "0.0.1", lambda: setattr(versions, "VERSION", "0.0.1")),
        ("Python", "3.99", _as_python_3_99),
        ("torch", "1.2.3", lambda: setattr(torch, "__version__", "1.2.3+cu126")),
    ],
)
def test_another_version_is_refused_with_both(served, processes, caplog, name, theirs, pose):
    mesh, address, _ = served
    worker = processes.worker(address, 0, first=pose)
    both = f"it has {name} {theirs} and the controller {versions.versions()[name]}."
    assert worker.wait() == 1 and both in worker.output and both in caplog.text
    assert_works(mesh)


def test_a_wrong_key_is_told_to_both_ends_and_shown_to_neither(served, processes, caplog):
    mesh, address, _ = served
    worker = processes.worker(address, 0, key="not the key")
    assert worker.wait() == 1 and "does not hold this worker's key" in worker.output
    eventually(lambda: "does not hold the key" in caplog.text)
    assert not any(key in worker.output + caplog.text for key in (KEY, "not the key"))
    assert_works(mesh)


class Touch:
    """Unpickling it leaves a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


NNG_GREETING = b"\0SP\0\0\x10\0\0"


def messages(trap):
    """The pickle bare, as a line, and framed as a link's first message."""
    payload = pickle.dumps(Touch(trap))
    frame = struct.pack("<QQI", 0, len(payload), 0) + payload
    return [payload, payload + b"\n", NNG_GREETING + struct.pack(">Q", len(frame)) + frame]


def unchecking(key=None):
    """A client that takes any server, so that it is the server which has to refuse."""
    context = tls_context(key, server=False) if key else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def answer_to(port, data, context=None):
    """All that comes back before the other end hangs up. Raises `TimeoutError` if it does not."""
    answer = b""
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            peer = stack.enter_context(context.wrap_socket(peer)) if context else peer
            peer.sendall(data)
            while more := peer.recv(4096):
                answer += more
    return answer


def pester(port, trap):
    greeting = supervision.to_line(supervision.Versions(0, versions.versions()))
    oversized = [b"\x16\x03\x03\xff\xff" + bytes(70_000), NNG_GREETING + b"\x7f" * 8 + bytes(99)]
    for data in [random.Random(0).randbytes(70_000), *oversized, *messages(trap)]:
        assert answer_to(port, data + bytes(70_000))[:1] in (b"", b"\x15")  # at most a TLS alert
    for context in (unchecking(), unchecking("not the key")):
        for data in (greeting, messages(trap)[-1]):
            assert answer_to(port, data, context) == b""


def test_strangers_at_the_door_are_turned_away(served, tmp_path):
    mesh, address, _ = served
    pester(parse_address(address)[1], tmp_path / "trap")
    assert_works(mesh)
    assert not (tmp_path / "trap").exists()


def test_the_trap_would_spring(tmp_path):
    pickle.loads(messages(tmp_path / "trap")[0])
    assert (tmp_path / "trap").exists()


def test_the_door_reads_only_short_json_even_from_one_who_has_the_key(served, tmp_path):
    mesh, address, _ = served
    port, context = parse_address(address)[1], tls_context(KEY, server=False)
    endless = bytes(supervision.LONGEST_LINE + (1 << 17))
    wrong = [
        b'["ForRelay", "guess"]\n',
        b"[]\n",
        b'["Pong"]\n',
        b'["Versions", 0, 7]\n',
        b"[" * 100_000 + b"\n",
        b"\xff\n",
    ]
    for data in (endless, messages(tmp_path / "trap")[1], *wrong):
        assert answer_to(port, data, context) == b""
    assert_works(mesh)
    assert not (tmp_path / "trap").exists()


def test_a_silent_peer_is_dropped(served, monkeypatch):
    monkeypatch.setattr(door, "_HANDSHAKE_PATIENCE", 0.1)
    assert answer_to(parse_address(served[1])[1], b"") == b""
    assert_works(served[0])


def test_strangers_cannot_take_a_links_place_before_or_after_its_worker_comes(
    processes, tmp_path, monkeypatch
):
    monkeypatch.setattr(door, "_STRANGERS", 4)
    opening, trap = listening(n=1), tmp_path / "trap"
    opening._shell.start()
    port = int(eventually(lambda: opening._launcher.posts.get(0)).address)

    def try_to_enter():
        pester(port, trap)
        with contextlib.closing(Link(lambda: None, lambda: None)) as link:
            link.send(pickle.dumps(Touch(trap)))
            with pytest.raises(pynng.NNGException):
                link.dial(f"127.0.0.1:{port}", "ab" * 32)

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: opening._shell.stop(drain=False).result())
        try_to_enter()
        for silent in [("127.0.0.1", port), parse_address(opening.address)] * 8:
            stack.enter_context(socket.create_connection(silent))
        processes.worker(opening.address, 0)
        with opening as mesh:
            try_to_enter()
            assert_works(mesh)
    assert not trap.exists()


def test_a_link_takes_no_certificate_in_place_of_its_secret():
    context = tls_context(KEY, server=True)
    context.verify_mode, context.minimum_version = ssl.CERT_NONE, ssl.TLSVersion.TLSv1_2
    entered = []

    def pose_as_controller():
        with contextlib.suppress(OSError), context.wrap_socket(server.accept()[0], True) as peer:
            entered.append(peer.send(NNG_GREETING))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (impostor := threading.Thread(target=pose_as_controller, daemon=True)).start()
        link = Link(lambda: None, lambda: None)
        with contextlib.closing(link), pytest.raises(pynng.NNGException):
            link.dial(f"127.0.0.1:{server.getsockname()[1]}", "ab" * 32)
        impostor.join()
    assert not entered


def test_an_oversized_frame_ends_a_link_even_with_the_secret():
    down = threading.Event()
    with (
        contextlib.closing(Link(down.set, lambda: None)) as ours,
        contextlib.closing(Link(lambda: None, lambda: None)) as theirs,
    ):
        theirs.dial(f"127.0.0.1:{ours.listen_secured('127.0.0.1', 0, 'ab' * 32)}", "ab" * 32)
        theirs._send_frame(bytes(17 << 20))
        assert down.wait(30) and not list(ours.receive())


@pytest.mark.parametrize("turns", range(3))
def test_a_supervisor_is_told_to_leave_even_if_an_order_is_half_written(processes, turns):
    opening = listening(n=1)
    worker, shell = processes.worker(opening.address, 0), opening._shell

    def order_after(turns):
        if turns:
            shell._soon(order_after, turns - 1)
        else:
            line.order(supervision.Ping())

    with opening:
        line = opening._launcher.guests[0].line
        shell._soon(lambda: (shell._halt(), order_after(turns)))
        assert worker.wait() == 0, worker.output


def test_there_is_no_default_key(monkeypatch, capsys):
    monkeypatch.setenv("AMONARCH_KEY", KEY)
    with pytest.raises(TypeError, match="key"):
        listen_mesh("127.0.0.1:0", n=1)
    for key in (None, "", b""):
        with pytest.raises(ValueError, match="must be a secret"):
            listen_mesh("127.0.0.1:0", key=key, n=1)
    monkeypatch.delenv("AMONARCH_KEY")
    assert main(["worker", "--connect=127.0.0.1:0", "--rank=0"]) == 2
    assert "set AMONARCH_KEY" in capsys.readouterr().err


def test_the_key_is_in_no_command_line_environment_or_log(caplog):
    caplog.set_level(logging.DEBUG)
    opening = listening(n=1)
    command = [sys.executable, "-m", "amonarch", "worker", "--connect", opening.address]
    env = os.environ | {"AMONARCH_KEY": KEY, "RANK": "0"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as supervisor:
        try:
            with opening as mesh:
                seen = [call_on_all(mesh, lambda: dict(os.environ)), mesh.status().result()]
                for pid in {supervisor.pid, *pids_of(mesh)}:
                    seen += [Path(f"/proc/{pid}/{x}").read_bytes() for x in ("cmdline", "environ")]
            said = supervisor.communicate(timeout=30)[1]
        finally:
            supervisor.kill()
    assert supervisor.returncode == 0 and "rank 0 has joined" in said
    assert "--connect" in str(seen) and KEY not in str([seen, said, caplog.text, vars(opening)])


def test_a_local_mesh_opens_no_port_beyond_loopback(mesh):
    amonarch.ready(mesh.rank("dp").reduce(("dp", "tp"))).result()
    supervisor = psutil.Process(pids_of(mesh)[0]).ppid()
    found = sockets({os.getpid(), *family(supervisor)}, psutil.CONN_LISTEN)
    assert found and all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in found)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"address": "localhost"}, ValueError, "HOST:PORT"),
        ({"ports": range(29601, 29602)}, ValueError, "2 workers need 2 ports"),
        ({"ports": 29601}, ValueError, "range of ports"),
        ({"interface": 0}, TypeError, "eth0"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, error, text):
    with pytest.raises(error, match=text):
        listening(**options)


def test_an_address_in_use_is_refused_at_the_call(served):
    with pytest.raises(OSError, match="cannot listen on"):
        listening(served[1])


def test_a_worker_says_what_it_lacks(served, processes):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unanswered = processes.worker(f"127.0.0.1:{deaf.getsockname()[1]}", 0, "--timeout=0")
        assert unanswered.wait() == 1 and "no controller answered" in unanswered.output
    unplugged = processes.worker(served[1], 0, "--interface=nothing0")
    assert unplugged.wait() == 1 and "no interface 'nothing0'" in unplugged.output
    rankless = processes.worker(served[1], env={"RANK": "first"})
    assert rankless.wait() == 2 and "RANK is 'first'" in rankless.output


@pytest.mark.parametrize(("extra", "module"), [("ray", "ray"), ("slurm", "submitit")])
def test_a_missing_extra_says_how_to_install_it(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '/.*\[{extra}\]'"):
        getattr(amonarch, f"{extra}_mesh")(n=1)
