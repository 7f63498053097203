"""Damaged frames, messages, lines and manifests give a clear error, in bounded time and memory.

With `FUZZ_SCALE=30` in the environment, it tries 30 times as many.
"""

import contextlib
import functools
import itertools
import json
import mmap
import os
import select
import shutil
import socket
import struct
import sys
import tempfile
import threading
import tracemalloc
from typing import get_args

import psutil
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import ROOT, assert_same, call_on_all

import amonarch
from amonarch.checkpoint import manifest
from amonarch.host.supervisor import ControllerLine
from amonarch.protocol import supervision
from amonarch.protocol.codec import Garbled, decode, encode
from amonarch.protocol.data import INLINE_BYTES, Data, landing_zone
from amonarch.protocol.replies import Answer
from amonarch.transport.link import CHUNK_BYTES, SHARED_BYTES, Link, LinkError

FIXTURE = ROOT / "tests/fixtures/checkpoint_v1"
MEMORY_LIMIT = 64 << 20
PROCESS = psutil.Process()


def fuzzed(examples):
    """`FUZZ_SCALE=30` in the environment runs thirty times as many."""
    scale = int(os.environ.get("FUZZ_SCALE", 1))
    return settings(
        max_examples=examples * scale,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextlib.contextmanager
def bounded_memory():
    """Python's peak, and what the process has gained by the end."""
    before = PROCESS.memory_info().rss
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak, PROCESS.memory_info().rss - before) < MEMORY_LIMIT


@st.composite
def damaged(draw, original):
    """With a stretch replaced, which covers flips, cuts and insertions."""
    start = draw(st.integers(0, len(original)))
    end = draw(st.sampled_from([start, start + 1, start + 8, len(original)]))
    return original[:start] + draw(st.binary(max_size=8)) + original[end:]


EDGES = [-1, 0, 1, 2, 2**31, 2**62, 2**63, 2**64, 10**30]
JSON = st.recursive(
    st.sampled_from([None, True, 0.5, float("nan"), float("inf"), *EDGES]) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)


# Frames

SIZES = st.sampled_from([0, 1, 5, CHUNK_BYTES, CHUNK_BYTES + 1, 1 << 28, 1 << 50, 2**64 - 1])


def header(number, length, sizes, count=None):
    head = struct.pack("<QQI", number, length, len(sizes) if count is None else count)
    return head + struct.pack(f"<{len(sizes)}Q", *sizes)


@st.composite
def first_frames(draw):
    body = draw(st.binary(max_size=5))
    number, length = draw(st.sampled_from([0, 0, 0, 1, 7])), draw(st.just(len(body)) | SIZES)
    count = draw(st.sampled_from([None, None, None, 1, 2**32 - 1]))
    return header(number, length, draw(st.lists(SIZES, max_size=3)), count) + body


def receive_frames(frames, shared, messages=None):
    """The messages that a link makes of `frames`, which another sends as they are."""
    messages = [] if messages is None else messages
    memory = memoryview(mmap.mmap(-1, SHARED_BYTES)) if shared else None
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, contextlib.ExitStack() as stack:
        receiver, sender = (Link(lambda: None, lambda: None, landing_zone, memory) for _ in "ab")
        for link in (receiver, sender):
            stack.callback(link.close)
        receiver.listen(address := f"ipc://{directory}/link")
        sender.dial(address)
        for frame in frames:
            while not sender._send_frame(frame):
                select.select([sender.writable_fd], [], [], 0.01)
        with bounded_memory():
            while receiver.frames_received < len(frames):
                select.select([receiver.readable_fd], [], [], 0.01)
                messages += receiver.receive()
        return messages


@fuzzed(100)
@given(
    st.lists(first_frames() | st.sampled_from([b"F", b"E"]) | st.binary(max_size=30), max_size=4),
    st.booleans(),
)
@example([header(0, 1 << 28, [])], False)
@example([header(0, 0, [1 << 50])], False)
@example([header(0, 0, [2**64 - 1]), b"F"], True)
@example([header(0, 0, [1 << 20] * 200_000)], False)
@example([header(0, 0, [0] * 200_000)], False)
def test_any_frames_make_whole_messages_or_a_link_error(frames, shared):
    with contextlib.suppress(LinkError):
        messages = receive_frames(frames, shared)
        assert len(messages) <= len(frames)
        if messages:
            _, length, count = struct.unpack_from("<QQI", frames[0])
            assert (len(messages[0][0]), len(messages[0][1])) == (length, count)


def frames_of(number, body, attachments, chunk):
    sizes = [len(attachment) for attachment in attachments]
    inline = body if len(body) <= chunk else b""
    parts = attachments if inline else [body, *attachments]
    chunks = [part[at : at + chunk] for part in parts for at in range(0, len(part), chunk)]
    return [header(number, len(body), sizes) + inline, *chunks]


MESSAGES = st.tuples(st.binary(max_size=12), st.lists(st.binary(max_size=12), max_size=3))


@fuzzed(100)
@given(st.lists(MESSAGES, min_size=1, max_size=4), st.integers(1, 8), st.data())
def test_the_messages_before_a_damaged_frame_arrive_as_they_were_sent(sent, chunk, data):
    framed = [frames_of(number, *message, chunk) for number, message in enumerate(sent)]
    frames = [frame for message in framed for frame in message]
    at = len(frames) - data.draw(st.integers(0, len(frames)), "frames from the damage on")
    if rest := frames[at:]:
        dropped, repeated, swapped = rest[1:], [rest[0], *rest], [*rest[1:2], rest[0], *rest[2:]]
        altered = [data.draw(damaged(rest[0])), *rest[1:]]
        frames[at:] = data.draw(st.sampled_from([dropped, repeated, swapped, altered]))
    received = []
    with contextlib.suppress(LinkError) if rest else contextlib.nullcontext():
        receive_frames(frames, False, received)
    whole = sum(end <= at for end in itertools.accumulate(map(len, framed)))
    found = [(bytes(body), [bytes(t.tolist()) for t in ts]) for body, ts in received[:whole]]
    assert found == sent[:whole]


@pytest.mark.parametrize(
    ("frames", "shared", "message"),
    [
        ([b"short"], False, "shorter than its header"),
        ([header(0, 3, []) + b"four"], False, "not as long"),
        ([header(0, CHUNK_BYTES + 1, []) + b"stray"], False, "not as long"),
        ([header(0, 0, [2]), b"three"], False, "longer than"),
        ([header(0, 0, [1 << 60]), b"x"], False, "no memory"),
        ([header(0, 0, [2]), b"xy"], True, "shared memory"),
        ([b"E"], True, "receipt"),
    ],
)
def test_a_frame_out_of_place_is_named(frames, shared, message):
    with pytest.raises(LinkError, match=message):
        receive_frames(frames, shared)


def test_a_worker_that_garbles_its_link_is_lost_and_the_others_go_on():
    def garble(send):
        import gc

        (link,) = (found for found in gc.get_objects() if type(found) is Link)
        getattr(link, send)(b"nonsense")
        threading.Event().wait()

    with amonarch.local_mesh(dp=3, device="cpu") as mesh:
        for rank, send in enumerate(["_send_frame", "send"], 1):
            with pytest.raises(amonarch.WorkerLost, match="sent a garbled message"):
                call_on_all(mesh.slice(dp=rank), garble, send)
        assert call_on_all(mesh.slice(dp=0), lambda: 7) == [7]


# Messages

VALUES = [torch.arange(6.0), torch.arange(INLINE_BYTES)]
BODY, ATTACHMENTS = encode(Answer(3, [Data.snapshot(value) for value in VALUES]))


def landed(attachment):
    tensor, room = landing_zone(len(attachment))
    room[:] = attachment
    return tensor


@fuzzed(100)
@given(
    damaged(BODY) | st.just(BODY) | st.binary(max_size=20),
    st.sampled_from([[None], [None], [], [-1], [None, 8]]),
)
def test_a_message_is_decoded_as_it_was_sent_or_not_at_all(body, ends):
    attachments = [landed(ATTACHMENTS[0][:end]) for end in ends]
    if (body, ends) == (BODY, [None]):
        assert_same(decode(body, attachments).value, VALUES)
        return
    with bounded_memory(), pytest.raises(Garbled, match="checksum"):
        decode(body, attachments)


# Supervisors' lines

KINDS = get_args(supervision.Report | supervision.Order)


@st.composite
def lines(draw):
    kind = draw(st.sampled_from(KINDS))
    fields = list(draw(st.from_type(kind)))
    if fields and draw(st.booleans()):
        fields[draw(st.integers(0, len(fields) - 1))] = draw(JSON)
    return json.dumps([kind.__name__, *fields]).encode()


@fuzzed(100)
@given(lines() | lines().flatmap(damaged) | JSON.map(lambda value: json.dumps(value).encode()))
@example(b"[" * supervision.LONGEST_LINE)
@example(b'["End", ' + b"9" * (supervision.LONGEST_LINE - 10) + b"]")
@example(b'["Started", [], 0, 0]')
@example(b'["Join", "host", 1, "address", null, [1], []]')
@example(b'{"Pong": 1}')
def test_a_line_is_a_message_with_fields_of_the_right_types_or_is_refused(line):
    with bounded_memory():
        try:
            message = supervision.from_line(line)
        except ValueError as error:
            assert "is not a message of amonarch's" in str(error) and len(str(error)) < 500
            return
    assert json.loads(line)[0] == type(message).__name__
    for name, value in message._asdict().items():
        assert isinstance(value, int) or name not in ("rank", "serial", "pid", "code")
        assert isinstance(value, str) or name not in ("host", "address", "output", "refusal")
        assert name not in ("gpus", "path") or all(isinstance(item, str) for item in value)


@fuzzed(50)
@given(st.one_of(*map(st.from_type, KINDS)))
def test_every_message_survives_its_line(message):
    line = supervision.to_line(message)
    assert supervision.to_line(supervision.from_line(line)) == line


@pytest.mark.parametrize(
    "data", [b"x" * (2 * supervision.LONGEST_LINE), b"[1]\n", b'["Pong"]\n'], ids=len
)
def test_a_supervisor_takes_nonsense_for_a_cut_line(data):
    def write():
        with contextlib.suppress(OSError):
            theirs.sendall(data)

    ours, theirs = socket.socketpair()
    with theirs:
        (writer := threading.Thread(target=write)).start()
        with ours, pytest.raises(OSError, match="garbled"):
            ControllerLine(ours).receive()
        writer.join()


# Manifests

TEXT = (FIXTURE / manifest.NAME).read_bytes()


def paths_in(node, path=()):
    yield path, node
    children = node.items() if type(node) is dict else enumerate(node) if type(node) is list else ()
    for key, child in children:
        yield from paths_in(child, (*path, key))


PARTS = dict(paths_in(json.loads(TEXT)))
DTYPE_NAMES = sorted(manifest.values.DTYPES)


@st.composite
def edited_manifests(draw):
    """Valid JSON, with a few parts removed, swapped for others, or made up."""
    document = json.loads(TEXT)
    for _ in range(draw(st.integers(1, 2))):
        *outer, last = draw(st.sampled_from([path for path, _ in paths_in(document) if path]))
        parent = dict(paths_in(document))[tuple(outer)]
        others = st.sampled_from(DTYPE_NAMES if last == "dtype" else list(PARTS.values()))
        if draw(st.integers(0, 5)):
            parent[last] = json.loads(json.dumps(draw(JSON | others)))
        else:
            del parent[last]
    return json.dumps(document).encode()


def with_local_tensor(**entry):
    document = json.loads(TEXT)
    document["tensors"][3] = entry
    return json.dumps(document).encode()


@pytest.fixture
def loads(mesh, tmp_path):
    """A function that says whether the checkpoint loads with another manifest."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    amonarch.load(tmp_path, mesh).result()

    def load(text):
        (tmp_path / manifest.NAME).write_bytes(text)
        with bounded_memory(), contextlib.suppress(amonarch.CheckpointError):
            manifest.read(str(tmp_path))
        try:
            amonarch.load(tmp_path, mesh).result()
        except amonarch.CheckpointError as error:
            assert str(tmp_path) in str(error) or "does not fit" in str(error)
            assert len(str(error)) < 3000
            return False
        return True

    return load


@fuzzed(100)
@given(edited_manifests() | damaged(TEXT))
@example(with_local_tensor(dtype="int8", shape=[0, 2**62], data=""))
@example(with_local_tensor(dtype="int8", shape=[0, 2**62, 4], data=""))
@example(with_local_tensor(dtype="int8", shape=[2**40], data=""))
@example(with_local_tensor(dtype="int8", shape=[2**40], mesh=0))
@example(TEXT.replace(b'"version": 1,', b'"version": ' + b"9" * 100_000 + b","))
@example(TEXT.replace(b'"tp"', b'"' + b"x" * 100_000 + b'"'))
def test_any_manifest_loads_or_gives_a_checkpoint_error(loads, text):
    assert loads(text) or text != TEXT


def nested(levels, node):
    return functools.reduce(lambda inner, _: [inner], range(levels), node)


def with_equal_hashes(count, node):
    return {"dict": [[n * sys.hash_info.modulus, node] for n in range(count)]}


TENSOR = {"tensor": 0}
COSTLY_TREES = {
    "deep": (nested(61, [TENSOR] * 70_000), "so long or so deep"),
    "long key": ({"dict": [[{"tuple": [0] * 3000}, [TENSOR] * 3000]]}, "so long or so deep"),
    "equal keys": (with_equal_hashes(1000, None), "one hash"),
    "equal paths": (with_equal_hashes(30, with_equal_hashes(30, TENSOR)), "one hash"),
}


@pytest.mark.parametrize("name", COSTLY_TREES)
def test_a_tree_whose_cost_outgrows_its_size_is_refused(name, tmp_path):
    tree, message = COSTLY_TREES[name]
    (tmp_path / manifest.NAME).write_text(json.dumps(json.loads(TEXT) | {"tree": tree}))
    with pytest.raises(amonarch.CheckpointError, match=message):
        manifest.read(str(tmp_path))


def test_a_save_refuses_what_a_load_would(one, tmp_path):
    tensor = amonarch.distribute(torch.ones(1), one)
    with pytest.raises(amonarch.UsageError, match="one hash"):
        amonarch.save({n * sys.hash_info.modulus: tensor for n in range(100)}, tmp_path)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_manifest_may_name_any_dtype(loads):
    for name in DTYPE_NAMES:
        size = manifest.values.DTYPES[name].itemsize
        loaded = loads(with_local_tensor(dtype=name, shape=[3], data="AAAA" * size))
        assert loaded != name.startswith("q")
