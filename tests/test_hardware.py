import platform

import pytest
import torch

from support import run_python
from zoo import hardware

COUNT_ALLOCATOR_CHANGES = """
import sys
import zoo

calls = []
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and args[1] == "mallopt" and calls.append(args))
model = zoo.build("gpt-tiny", n_layers=1)
model.generate("a", max_new_tokens=2)
zoo.evaluate(model, "a text to score")
zoo.train(model, "one two three\\n" * 100, steps=1, block_size=8)
library_call_count = len(calls)
zoo.hardware.tune_process_allocator()
print(library_call_count, len(calls))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt is specific to glibc")
def test_library_calls_leave_the_host_allocator_alone():
    result = run_python("-c", "import zoo.hardware" + COUNT_ALLOCATOR_CHANGES)
    assert result.stdout.split() == ["0", "1"], result.stderr


def test_thread_count_follows_the_cgroup_quota(tmp_path, monkeypatch):
    quota_file = tmp_path / "cpu.max"
    quota_file.write_text("100000 100000")
    monkeypatch.setattr(hardware, "CGROUP_CPU_QUOTA_FILE", quota_file)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    original_count = torch.get_num_threads()
    torch.set_num_threads(4)
    hardware.apply_cgroup_thread_limit.__wrapped__()
    limited_count = torch.get_num_threads()
    torch.set_num_threads(original_count)
    assert limited_count == 1


@pytest.mark.parametrize("has_gpu", [False, True])
def test_auto_device_prefers_a_gpu(has_gpu, monkeypatch):
    requested_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch, "empty", lambda _, device: requested_devices.append(device) or torch.zeros(0))
    hardware.resolve_device("auto")
    assert requested_devices == ["cuda" if has_gpu else "cpu"]
