"""Every format gives the same figures, and a file that cannot be used is refused with its remedy."""

import gzip
import json
import random
import sqlite3
from contextlib import closing
from io import BytesIO

import pytest

from streamscope.analysis.files import read_gradually, read_recording
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.profiles import nsight, torch_profiler
from streamscope.profiles.kernel_names import family_of, short_name
from streamscope.profiles.reading import holds_a_profile
from streamscope.tracing.file import RecordingError
from streamscope.tracing.recording import Recording
from streamscope.visualizer.export.chrome import chrome_trace
from support.profiles import FORMS, Profile, training
from support.recordings import damaged


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_the_figures_that_were_written(tmp_path, form):
    figures = training().report(tmp_path, form)
    overall = figures["overall"]
    assert (overall["kernels"], overall["copies"], overall["threads"], overall["streams"]) == (63, 3, 2, 2)
    assert (overall["busy_ns"], overall["max_queued"], overall["races"]) == (3 * 8_102_000, 19, [])
    api, where = "hip" if form == "rocm" else "cuda", "aten::item" if form == "nsight" else "train.py:12"
    assert [(each["call"], each["where"], each["count"], each["time_ns"]) for each in overall["waits"]] == [
        (f"{api}MemcpyAsync", where, 3, 3 * 7_010_000),
        (f"{api}StreamSynchronize", where, 3, 3 * 5_000),
    ]
    assert overall["waits"][0]["longest"]["for"] == "4 B to pageable memory, behind 18 operations on stream 7"
    assert [step["name"] for step in figures["steps"]] == [f"ProfilerStep#{n}" for n in (5, 6, 7)]
    for step in figures["steps"]:
        assert sum(step["host"]["phases_ns"].values()) == step["duration_ns"]
        assert step["device"]["busy_ns"] + sum(step["device"]["idle_ns"].values()) == step["duration_ns"]


@pytest.mark.parametrize("origin", [0, 6_500_000_000_000, 1_700_000_000_000_000])
def test_no_nanosecond_is_lost_on_a_large_clock(tmp_path, origin):
    profile = Profile()
    profile.launch(0.001, 10.002, 10.005)
    profile.launch(6.003, 12.007, 12.008)
    ops = profile.opened(tmp_path, origin=origin).ops_enqueued()
    assert [(op.enqueued, op.start, op.end) for op in ops] == [(0, 10_001, 10_004), (6_002, 12_006, 12_007)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text)["traceEvents"]).encode(),
        lambda text: (
            text.encode().replace(b"python", b"pyth\xf6n\t", 1).replace(b"pyth\xf6n\t_f", b"python_f")
        ),
        lambda text: text.encode().replace(b'"A GPU"', b'"A\t\xff GPU"'),
    ],
    ids=["mark", "utf-16", "indented", "only events", "latin-1", "control"],
)
def test_a_trace_that_was_saved_another_way_gives_the_same_figures(tmp_path, resave):
    path = training().save(tmp_path / "trace.json")
    expected = report(read_recording(path))["overall"]
    path.write_bytes(resave(path.read_text()))
    assert report(read_recording(path))["overall"] == expected
    assert holds_a_profile(BytesIO(path.read_bytes()))


def test_a_profile_is_told_from_other_files_wherever_its_events_begin(tmp_path):
    events = json.loads(training().as_text())["traceEvents"]
    late = json.dumps({"about": "x" * 3_000_000, "traceEvents": events}).encode("utf-16")
    ours = "".join(chrome_trace(training().opened(tmp_path))).encode()
    others = [ours, b"", b'<html>"correlation": 1', b'{"version": 2}\n[0.1, "o", "\\"stream\\": 7"]']
    assert [holds_a_profile(BytesIO(each)) for each in [late, *others]] == [True, *[False] * 4]
    assert all(
        holds_a_profile(BytesIO(training().save(tmp_path / form, form).read_bytes())) for form in FORMS
    )


def test_progress_only_rises(tmp_path):
    shares = list(read_gradually(training(200).save(tmp_path / "trace"), Recording()))
    assert len(shares) > 10
    assert shares == sorted(shares)
    assert shares[0] >= 0 and 0.9 < shares[-1] <= 1


def only_host():
    profile = Profile()
    profile.add("cpu_op", "aten::mm", 0, 10)
    profile.call("cudaMalloc", 1, 5)
    return profile


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def foreign_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE pets (name)")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: only_host().save(path), r"(?s)no device events.*ProfilerActivity.CUDA"),
        (lambda path: only_host().save(path, "nsight"), r"(?s)no device events.*nsys profile --trace=cuda"),
        (lambda path: path.write_bytes(b"NVIDIA Tegra Profiler Report 2024"), "nsys export --type sqlite -o"),
        (lambda path: cut(training().save(path)), "is cut short"),
        (lambda path: cut(training().save(path, "torch gzipped")), "is cut short"),
        (lambda path: cut(training().save(path, "nsight")), "damaged or cut short"),
        (
            lambda path: path.write_bytes(gzip.compress(training().save(path, "nsight").read_bytes())),
            "gunzip",
        ),
        (lambda path: path.write_bytes(b"\x1f\x8bnot gzip at all"), "is damaged"),
        (lambda path: path.write_text('{"traceEvents": [{"ph": "X", "ts": inf}]}'), "damaged at event 1"),
        (
            lambda path: path.write_text('{"traceEvents": [{"ph": "X", "cat": "v8"}]}'),
            "none of torch.profiler's",
        ),
        (lambda path: path.write_text('{"model_type": "llama"}'), "not a streamscope recording, a torch"),
        (lambda path: path.write_text('{"traceEvents": 3}'), "not a streamscope recording, a torch"),
        (foreign_database, "not an Nsight Systems export"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, make, message):
    make(tmp_path / "file")
    with pytest.raises(RecordingError, match=message):
        read_recording(tmp_path / "file")


@pytest.mark.parametrize(
    ("form", "module", "limit"),
    [
        ("torch", torch_profiler, "LARGEST_TRACE"),
        ("torch gzipped", torch_profiler, "LARGEST_TRACE"),
        ("torch", torch_profiler, "MOST_EVENTS"),
        ("nsight", nsight, "MOST_EVENTS"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, form, module, limit):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(RecordingError, match=r"over 100.*limit.*Record fewer steps"):
        training().opened(tmp_path, form)


def test_a_database_is_not_touched(tmp_path):
    path = training().save(tmp_path / "what? 100%#.sqlite", "nsight")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    for _ in read_gradually(path, recording := Recording()):
        assert list(tmp_path.iterdir()) == [path]
    assert (path.read_bytes(), len(recording.steps)) == (before, 3)


def test_a_damaged_event_is_named_and_the_rest_is_read(tmp_path):
    path = training().save(tmp_path / "trace")
    trace = json.loads(path.read_text())
    number, kernel = next(
        (i, each) for i, each in enumerate(trace["traceEvents"], 1) if each["cat"] == "kernel"
    )
    del kernel["dur"]
    path.write_text(json.dumps(trace))
    overall = report(read_recording(path))["overall"]
    assert overall["kernels"] == 62
    assert f"Left out as damaged: 1 event, first event {number}" in overall["notes"][0]


def test_any_damage_ends_in_a_report_or_a_message(tmp_path):
    path, chance, n_read = tmp_path / "trace", random.Random(0), 0
    profile = training(2)
    profile.target(profile.call("cudaEventSynchronize", 20_000, 20_005), event=(7, 1003))
    text = profile.save(path).read_text()
    for _ in range(300):
        trace = json.loads(text)
        for _ in range(5):
            trace["traceEvents"] = damaged(trace["traceEvents"], chance)
        path.write_text(json.dumps(trace))
        try:
            n_read += "limit" in full_report(report(read_recording(path)))
        except RecordingError as error:
            assert str(path) in str(error)
    assert n_read > 100


@pytest.mark.parametrize("form", ["torch", "nsight"])
@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("/home/alice/project/train.py", ".../train.py"),
        ("C:\\Users\\alice\\train.py", ".../train.py"),
        ("/home/alice/env/lib/python3.12/site-packages/vllm/runner.py", "vllm/runner.py"),
        ("models/llama.py", "models/llama.py"),
    ],
)
def test_no_path_names_its_user(tmp_path, form, path, source):
    profile = Profile()
    profile.add("user_annotation", f"load {path}", 0, 100)
    profile.add("python_function", f"{path}(3): step", 1, 99)
    profile.add("python_function", "/home/alice/pytorch/torch/autograd/profiler.py(9): __exit__", 8, 98)
    profile.add("python_function", "<module 'a' from '/home/alice/a.py'>", 9, 97)
    profile.add("cpu_op", "read /home/alice/data.bin", 1, 7)
    profile.launch(2, 10, 90, "kernel of /home/alice/kernels.cu")
    profile.call("cudaDeviceSynchronize", 10, 95)
    (tmp_path / "alice").mkdir()
    recording = profile.opened(tmp_path / "alice", form)
    figures = report(recording)
    assert "alice" not in json.dumps(figures) + "".join(chrome_trace(recording))
    assert figures["steps"][0]["name"] == f"load {source}"
    if form == "torch":
        (wait,) = figures["overall"]["waits"]
        assert (wait["where"], wait["cause"]) == (
            f"{source}:3",
            "the profiler waits for the device as it stops",
        )


def test_names_stay_text(tmp_path):
    profile = Profile()
    profile.add("user_annotation", "\x1b]0;title\x07\nstep", 0, 100)
    profile.launch(1, 10, 90, "[bold]\x1b[2J")
    profile.call("cudaDeviceSynchronize", 10, 95)
    text = full_report(profile.report(tmp_path))
    assert "[bold]␛[2J" in text and "␛]0;title␇\\nstep" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("signature", "name", "family"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, "
            "at::native::binary_internal::MulFunctor<float> >, std::array<char*, 3ul> >(int, char*)",
            "Mul (elementwise)",
            "small",
        ),
        (
            "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl<at::native::(anonymous "
            "namespace)::where_kernel_impl(at::TensorIterator&)::{lambda()#1}> >(int)",
            "where (elementwise)",
            "small",
        ),
        (
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, MeanOps<float> > >(R)",
            "Mean (reduce)",
            "small",
        ),
        (
            "void cutlass::Kernel<cutlass_80_simt_sgemm_nn>(cutlass_80_simt_sgemm_nn::Params)",
            "cutlass_80_simt_sgemm_nn",
            "product",
        ),
        (
            "void flash::flash_fwd_kernel<Traits<64, 128>, true>(flash::Params)",
            "flash_fwd_kernel",
            "attention",
        ),
        ("void fbgemm_gpu::permute_kernel<int>(int)", "permute_kernel", "small"),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevComm*)", "ncclDevKernel_AllGather_RING_LL", "collective"),
        (
            "Cijk_Alik_Bljk_BBS_BH_UserArgs_MT16x16x256_MI16x16x1_SN_" + "X" * 400,
            "Cijk_Alik_Bljk_MT16x16x256",
            "product",
        ),
        ("_ZN5aiter18act_and_mul_kernelIDF16bLi8EEEvPT_", "act_and_mul_kernel", "small"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_8PipelineEEEEEv", "Rmsnorm2dFwd", "small"),
        ("x" * 5123, "x" * 63 + "…", "small"),
        ("", "unnamed kernel", "small"),
    ],
    ids=range(12),
)
def test_a_kernels_name_is_cut_to_what_it_does(signature, name, family):
    assert (short_name(signature), family_of(signature)) == (name, family)
