"""A CUDA kernel from `load_inline`, launched on the default stream, with a fault that can be switched on."""

from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void negate_kernel(const float* x, float* y, long count) {
  long index = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (index < count) y[index] = -x[index];
}

void launch(long x, long y, long count, bool rounds_up) {
  long blocks = (count + (rounds_up ? 255 : 0)) / 256;
  if (blocks) negate_kernel<<<blocks, 256>>>((const float*)x, (float*)y, count);
}
"""
BINDING = """
#include <pybind11/pybind11.h>
void launch(long x, long y, long count, bool rounds_up);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("launch", &launch); }
"""
# Without torch's headers it builds in seconds.
_built = load_inline("opperf_negate", BINDING, SOURCE, no_implicit_headers=True)


def negate(x, rounds_up):
    x = x.contiguous()
    y = x.new_zeros(x.shape)
    _built.launch(x.data_ptr(), y.data_ptr(), x.numel(), rounds_up)
    return y
