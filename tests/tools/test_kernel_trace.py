"""bench/kernel_trace.py, on made-up records."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.api import ROOT
from support.server import wait_until

sys.path.append(str(ROOT / "bench"))
import kernel_trace  # noqa: E402

LAYERS = 4


def ours(kernel):
    name = f"loraplex::cuda::(anonymous namespace)::{kernel}"
    return f"void loraplex::cuda::RunKernel<{name} >({name}::Args)"


def line(start, length, name, stream=7, grid="1,1,1"):
    """Takes microseconds."""
    return f"{1000 * start}\t{1000 * (start + length)}\t{stream}\t{grid}\t128,1,1\t{name}\n"


def layers_from(start):
    """Each takes 100 us, of which 10 are idle. The grid of attention gives the layer away."""
    for layer in range(LAYERS):
        at = start + 100 * layer
        yield line(at, 20, ours("AttentionKernel<128>"), grid=f"{layer + 1},8,1")
        yield line(at + 20, 30, "nvjet_tst_64x8")
        yield line(at + 40, 15, ours("ShrinkKernel"), stream=9)
        yield line(at + 55, 35, "nvjet_tst_64x8")


def step_from(start):
    return [*layers_from(start), line(start + 100 * LAYERS, 10, ours("SampleKernel"))]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (ours("TileKernel<loraplex::cuda::Codes<4>, true>"), "TileKernel<Codes<4>,true>"),
        ("void at::native::fill<(int)4, at::F<void (int)> >(int, char*)", "fill<4,F<void (int)>>"),
        ("memcpy to the host", "memcpy to the host"),
    ],
)
def test_short_names(name, short):
    assert kernel_trace.short_name(name) == short


def test_steps_are_found_in_any_order_and_without_unfinished_work():
    lines = [*step_from(1), *step_from(500), *layers_from(1000), line(0, 0, ours("SampleKernel"))]
    steps = kernel_trace.split_steps(kernel_trace.parse(reversed(lines)))
    assert [(step[0].start, len(step)) for step in steps] == [(1000, 17), (500_000, 17)]


def test_the_summary_tells_overlapped_time_from_time_alone():
    lines = [line(1, 1, "memcpy to the host"), *step_from(9000), *step_from(9410)]
    steps = kernel_trace.split_steps(kernel_trace.parse(lines))
    total, _, *rows = kernel_trace.summary(steps, most=2)
    assert total == "410 us a step, of which 40 idle"
    assert [row.split() for row in rows] == [
        ["260", "220", "8", "32.5", "nvjet_tst_64x8"],
        ["80", "80", "4", "20.0", "AttentionKernel<128>"],
        ["70", "30", "5", "14.0", "2", "others"],
    ]


@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_the_timeline_is_one_layer_from_the_middle(chunks):
    lines = [each for chunk in range(1, chunks) for each in layers_from(1000 * chunk)]
    (step,) = kernel_trace.split_steps(kernel_trace.parse([*lines, *step_from(5000)]))
    _, *rows = kernel_trace.timeline(kernel_trace.middle_layer(step, LAYERS))
    assert [row.split() for row in rows] == [
        ["0.0", "20.0", "7", "2,8", "128", "AttentionKernel<128>"],
        ["20.0", "30.0", "7", "1", "128", "nvjet_tst_64x8"],
        ["40.0", "15.0", "9", "1", "128", "ShrinkKernel"],
        ["55.0", "35.0", "7", "1", "128", "nvjet_tst_64x8"],
    ]


def test_a_live_trace_waits_for_the_flush_and_gives_only_new_work(tmp_path):
    trace, request = kernel_trace.LiveTrace(tmp_path / "trace"), tmp_path / "trace.flush"
    with pytest.raises(RuntimeError, match="does not answer"):
        trace.take()
    request.unlink()
    with trace.path.open("w", buffering=1) as file, ThreadPoolExecutor() as pool:
        for name in "first", "second":
            taken = pool.submit(trace.take)
            wait_until(request.exists)
            file.write(line(1, 1, name))
            request.unlink()
            assert [record.name for record in taken.result()] == [name]
