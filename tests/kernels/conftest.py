import pytest
import torch

from zoo.kernels.target import are_kernels_available


@pytest.fixture(autouse=True, params=[1, 3], ids=["one_thread", "three_threads"])
def use_thread_count(request):
    if not are_kernels_available():
        pytest.skip("this build of torch has no OpenMP")
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with torch.no_grad():
        yield
    torch.set_num_threads(original_count)
