// What the operators share: threads, calling one through the dispatcher, and recording it for autograd.
//
// Nodes are written as torch's own are, not with torch::autograd::Function, which costs more than the kernel on
// small tensors and supports neither forward mode nor torch.func.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#if __has_include(<torch/csrc/stable/c/shim.h>)
#include <torch/csrc/stable/c/shim.h>
#define OPPERF_HAS_TORCHS_THREADS
#endif

namespace opperf {

using at::Tensor;
using torch::autograd::variable_list;

// Calls body(begin, end) on parts of [0, count), on torch's own threads. at::parallel_for is a template, and would use
// this compiler's OpenMP runtime, which need not be torch's. torch 2.9 offers no other, so it gets one thread.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
#ifdef OPPERF_HAS_TORCHS_THREADS
  const auto call = [](int64_t begin, int64_t end, void* context) { (*static_cast<Body*>(context))(begin, end); };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &body) == AOTI_TORCH_SUCCESS, "cannot start torch's threads");
#else
  body(0, count);
#endif
}

template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <typename Function, typename... Args>
Tensor below_autograd(Function function, const Args&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return function(args...);
}

// Makes a new Node the grad_fn of `out`. Torch holds nodes by shared_ptr or by intrusive_ptr, depending on release.
template <typename Node, typename Pointer = decltype(torch::autograd::Edge::function), typename... Args>
void record(const Tensor& out, const Tensor& input, Args&&... args) {
  Pointer node;
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    // deleteNode, which unwinds long graphs without recursion, is found through its argument's namespace.
    node = Pointer(new Node(std::forward<Args>(args)...), [](typename Pointer::element_type* n) { deleteNode(n); });
  } else {
    node = c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
  node->set_next_edges(torch::autograd::collect_next_edges(input));
  torch::autograd::set_history(out, node);
}

inline bool needs_gradient(const Tensor& x) { return c10::GradMode::is_enabled() && x.requires_grad(); }

// Forward mode has one level.
inline const Tensor& tangent(const Tensor& x) { return x._fw_grad(/*level=*/0); }
inline Tensor primal(const Tensor& x) { return x._fw_primal(/*level=*/0); }
inline void set_tangent(const Tensor& x, const Tensor& value) { x._set_fw_grad(value, /*level=*/0, false); }

}  // namespace opperf
