"""A hybrid's convolutions and recurrences in Triton."""

from recurrences import assert_gates_right, assert_right


def test_in_triton(triton_on, each_device, monkeypatch):
    kernels = triton_on(each_device)
    monkeypatch.setattr("foredraft.kernels.gpu.recurrent._MATRIX_ENTRIES", 512)  # two programs
    assert_right(kernels, num_passes=4)
    assert_gates_right(kernels)
