"""The checkpoint readers against torch.save, hand-assembled old files and mutated files."""

import argparse
import collections
import gzip
import io
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness import BadInput
from harness.checkpoints import pickle_parser
from harness.checkpoints.legacy_formats import read_stream_format
from harness.checkpoints.loading import read_checkpoint

DTYPE_NAMES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64"
DTYPES = [getattr(torch, name) for name in f"{DTYPE_NAMES} complex128 uint16 float8_e5m2".split()]


@pytest.fixture(scope="module")
def read_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "weights.bin"

    def read_content(content, suffix=".bin"):
        path.with_suffix(suffix).write_bytes(content)
        return read_checkpoint(path.with_suffix(suffix))

    return read_content


def serialize(saved, is_zip=False, protocol=2):
    stream = io.BytesIO()
    torch.save(saved, stream, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    return stream.getvalue()


@st.composite
def generate_views(draw):
    """Several strided views of one storage, with scalar, empty and overlapping ones."""
    dtype = draw(st.sampled_from(DTYPES))
    storage = torch.randint(2 if dtype == torch.bool else 256, (256 * dtype.itemsize,))
    storage, views = storage.to(torch.uint8).view(dtype), {}
    for index in range(draw(st.integers(1, 3))):
        axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 16)), max_size=4))
        shape, strides = [axis[0] for axis in axes], [axis[1] for axis in axes]
        views[f"view{index}"] = storage.as_strided(shape, strides, draw(st.integers(0, 60)))
    return views


@settings(max_examples=150)
@given(generate_views(), st.integers(2, 5))
def test_views_round_trip_bit_for_bit(read_bytes, views, protocol):
    actual = read_bytes(serialize(views, protocol=protocol))
    assert list(actual) == list(views)
    for key, expected in views.items():
        assert (actual[key].dtype, actual[key].shape) == (expected.dtype, expected.shape)
        flattened = [
            torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
            for tensor in (actual[key], expected)
        ]
        assert not expected.numel() or torch.equal(*(item.view(torch.uint8) for item in flattened))
    assert len({item.untyped_storage().data_ptr() for item in actual.values() if item.numel()}) < 2


def build_training_checkpoint():
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    network[0].bias.is_frozen = True
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(4, 2)).square().sum().backward()
    optimizer.step()
    return {
        "state_dict": network.state_dict(keep_vars=True),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "args": argparse.Namespace(data=Path("data"), device=torch.device("cuda"), tags={1}),
        "best": np.float32(0.9),
        "history": [np.arange(3.0), np.array(["a", None]), b"\xff", 2**70, torch.Size([2])],
    }


@pytest.mark.parametrize(("is_zip", "protocol"), [(False, 2), (False, 4), (False, 5), (True, 2)])
def test_training_state_beside_the_weights_is_ignored(read_bytes, is_zip, protocol):
    saved = build_training_checkpoint()
    actual = read_bytes(serialize(saved, is_zip, protocol))
    torch.testing.assert_close(dict(actual), dict(saved["state_dict"]), atol=0, rtol=0)


# Opcode assembly, for what current torch cannot write. Strings are Python 2's.
def encode(value):
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return b"U" + bytes([len(value.encode())]) + value.encode()
    if isinstance(value, tuple):
        return b"(" + b"".join(map(encode, value)) + b"t"
    if isinstance(value, list):
        return b"](" + b"".join(map(encode, value)) + b"e"
    return pickle.dumps(value, 2)[2:-1]


def encode_global(name):
    return "c{0}\n{2}\n".format(*name.rpartition(".")).encode()


def encode_call(name, *arguments):
    return encode_global(name) + encode(arguments) + b"R"


def encode_pickles(*values):
    return b"".join(b"\x80\x02" + encode(value) + b"." for value in values)


def encode_tensor(offset=0, shape=(2, 3), strides=(3, 1), length=6, view=None):
    identifier = ("storage", encode_global("torch.cuda.FloatStorage"), "7", "cuda:3", length, view)
    storage = encode(identifier) + b"Q"
    return encode_call("torch._utils._rebuild_tensor", storage, offset, shape, strides)


def encode_state_dict(**tensors):
    return encode_call("collections.OrderedDict", [list(item) for item in tensors.items()])


STORAGE_DATA = struct.pack("<q6f", 6, *range(6))


def build_stream_file(body, keys=("7",), data=STORAGE_DATA):
    return encode_pickles(0x1950A86A20F9469CFC6C, 1001, {}, body, list(keys)) + data


def encode_old_parameter(tensor):
    state = encode((tensor, None, None, True, False))
    return encode_global("torch.nn.parameter.Parameter") + b")\x81" + state + b"b"


PYTHON_2_FILE = build_stream_file(
    encode_state_dict(
        größe=encode_tensor(),
        view=encode_tensor(1, (2,), (2,), view=("8", 2, 4)),
        parameter=encode_old_parameter(encode_tensor(5, (1,), (1,))),
    )
    + (b"}" + encode("_metadata") + encode_state_dict(layer=b"}") + b"sb")
)


def build_tar_file(**overrides):
    members = {
        "sys_info": encode_pickles({}),
        "pickle": encode_pickles(encode_state_dict(weight=encode_old_parameter(b"U\x019Q"))),
        "tensors": encode_pickles(1, (9, 8, encode_global("torch.cuda.FloatTensor")))
        + struct.pack("<ii5q", 2, -1, 2, 2, 1, 2, 1),
        "storages": encode_pickles(1, (7, "cuda:0", encode_global("torch.FloatStorage")))
        + STORAGE_DATA
        + encode_pickles([(8, 7, 1, 5)]),
    } | overrides
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()[:4608]


def test_python_2_file_with_cuda_storages_and_storage_views(read_bytes):
    actual = {key: tensor.tolist() for key, tensor in read_bytes(PYTHON_2_FILE).items()}
    assert actual == {"größe": [[0, 1, 2], [3, 4, 5]], "view": [3, 5], "parameter": [5]}


def test_tar_format(read_bytes):
    assert read_bytes(build_tar_file())["weight"].tolist() == [[2, 4], [3, 5]]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_format_is_detected_from_content(read_bytes, suffix):
    state = {"weight": torch.rand(3)}
    # This header length starts with 0x80 0x02, as a pickle does.
    padded = [safetensors.torch.save(state, {"padding": "x" * size}) for size in range(500, 640)]
    ambiguous = next(content for content in padded if content.startswith(b"\x80\x02"))
    for content in (serialize(state), serialize(state, is_zip=True), ambiguous):
        assert read_bytes(content, suffix)["weight"].equal(state["weight"])


def build_tensor_file(**options):
    return build_stream_file(encode_state_dict(weight=encode_tensor(**options)))


def build_repeated_mappings():
    saved = {"epoch": 1}
    for _ in range(4):
        saved = dict.fromkeys(range(300), saved)
    return saved


EXPANDED = {"weight": torch.ones(1).expand(2**20, 2**20)}
INVALID_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\n<!DOCTYPE html><html><title>Sign in</title>",
    "compressed archive": gzip.compress(PYTHON_2_FILE),
    "expected a safetensors or torch.save file": pickle.dumps({"weight": [1.0]}),
    "pickled Python objects .'torch.nn.modules.linear.Linear'": serialize(nn.Linear(1, 1)),
    "offset 1 exceeds its storage": build_tensor_file(offset=1),
    r"strides \(4, 1\) and offset 0 exceeds": build_tensor_file(strides=(4, 1)),
    "exceeds its storage of 5": build_tensor_file(view=("8", 1, 5)),
    "offset is not an integer": build_tensor_file(offset=-1),
    "size or stride is not an integer": build_tensor_file(shape=(-2, 3)),
    "stride is not an integer": build_tensor_file(offset=5, strides=(-3, -1)),
    "strides is not a sequence of 2": build_tensor_file(strides=(1,)),
    "65 dimensions": build_tensor_file(shape=(1,) * 65, strides=(1,) * 65),
    "expands a storage of 6": build_tensor_file(shape=(2**40, 0)),
    "checkpoint: shape .* expands a storage of 1": serialize(EXPANDED),
    "'weight': shape .* expands a storage of 1": serialize(EXPANDED, is_zip=True),
    "need at least 4,398,046,511,104 bytes": build_tensor_file(length=2**40),
    "has 6 elements, expected 7": build_tensor_file(length=7),
    "two dtypes or lengths": build_stream_file([encode_tensor(), encode_tensor(length=7)]),
    "storage list differs": build_stream_file(encode_state_dict(a=encode_tensor()), keys=()),
    "missing stack or memo entry": build_stream_file(b"j\xff\xff\xff\x7f"),
    "limit of 20,000 nested mappings": serialize(build_repeated_mappings()),
    "tar archive lacks": build_tar_file().replace(b"storages", b"storagse"),
    "no storage or tensor has the key": build_tar_file(tensors=encode_pickles(0)),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_cause(read_bytes, message):
    with pytest.raises(BadInput, match=rf"weights\.bin.*{message}"):
        read_bytes(INVALID_FILES[message])


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_call_is_not_executed(read_bytes, tmp_path, is_zip):
    class MarkerWriter:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with pytest.raises(BadInput, match="pickled Python objects"):
        read_bytes(serialize({"model": {"w": torch.ones(1)}, "extra": MarkerWriter()}, is_zip))
    assert not (tmp_path / "marker").exists()


def test_deep_or_exponential_keys_are_never_hashed():
    deep, exponential = b")" + b"\x85" * 100_000, b")" + b"q\x00h\x00\x86" * 200
    sparse_memo = b"Nr\xff\xff\xff\xff"
    body = b"}(" + deep + b"N" + exponential + sparse_memo + b"u"
    assert list(read_stream_format(build_stream_file(body, (), b"")).values()) == [None, None]


def test_memo_references_count_toward_the_operation_limit(read_bytes, monkeypatch):
    monkeypatch.setattr(pickle_parser, "MAX_OPERATIONS", 20_000)
    pairs = encode([(index, None) for index in range(200)]) + b"q\x00"
    body = [pairs, *[encode_call("collections.OrderedDict", b"h\x00")] * 200]
    with pytest.raises(BadInput, match="limit of 20,000 pickle operations"):
        read_bytes(build_stream_file(body, (), b""))


def test_every_truncation_is_reported(read_bytes):
    content = serialize(collections.OrderedDict(weight=torch.ones(2), bias=torch.ones(1)))
    for length in range(1, len(content)):
        with pytest.raises(BadInput, match="is truncated"):
            read_bytes(content[:length])


SEED_FILES = [PYTHON_2_FILE, build_tar_file(), serialize(build_training_checkpoint())]
MUTATIONS = st.tuples(st.integers(15, 5000), st.integers(0, 4), st.binary(max_size=4))


@pytest.mark.filterwarnings("ignore:.*invalid .*escape sequence")
@settings(max_examples=500)
@given(st.sampled_from(SEED_FILES), st.lists(MUTATIONS, min_size=1, max_size=3))
def test_mutated_file_gives_valid_tensors_or_bad_input(read_bytes, seed_file, mutations):
    content = bytearray(seed_file)
    for offset, length, replacement in mutations:
        start = offset % len(content)
        content[start : start + length] = replacement
    try:
        checkpoint = read_bytes(content)
    except BadInput as error:
        assert "weights.bin" in str(error)
    else:
        assert all(item.untyped_storage().nbytes() <= len(content) for item in checkpoint.values())
