"""The largest batch, through kills."""

from batch_run import run_through_kills
from vitals import memory


def test_the_largest_batch_finishes_in_little_memory(tmp_path):
    peaks = []
    toll = run_through_kills(tmp_path, 50_000, 3760, 10, lambda gateway: peaks.append(memory(gateway, "VmHWM")))
    print(f"\n{toll}; the gateways peaked at {max(peaks):.0f} MiB")
    assert toll.input_bytes > 198e6 and max(peaks) < 100
