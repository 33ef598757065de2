"""Accounts for each function that torch exports and that has no rule of its name.

A function that is in neither table, and is no in-place form or synonym of one that has a rule, is a gap in the
catalogue. The patterns are therefore narrow: a new operator must not match any of them.
"""

from __future__ import annotations

import re

# Functions that the rule of another name measures.
MEASURED_AS = {
    "coalesce": "coalesce_entries",
    "cpu": "device_to_host",
    "cuda": "host_to_device",
    "dequantize": "dequantize_per_tensor",
    "nested.to_padded_tensor": "pad_nested",
    "to_padded_tensor": "pad_nested",
    "rnn_tanh": "rnn",
    "type": "to",
    "to_sparse_coo": "to_sparse",
    **dict.fromkeys(("ipu", "mtia", "xpu"), "host_to_device"),
    **{f"adaptive_max_pool{rank}d_with_indices": f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)},
    **{f"fractional_max_pool{rank}d_with_indices": f"fractional_max_pool{rank}d" for rank in (2, 3)},
}

# Each reason, with patterns for the names that it excludes. Names are without `torch.`, `nn.functional.` or `Tensor.`.
_EXCLUSIONS = {
    "it reads or changes a setting, or tests a property": r"""
        (get|set|is)_[a-z]\w* autocast_\w+_nesting clear_autocast_cache are_deterministic_algorithms_enabled
        use_deterministic_algorithms compiled_with_cxx11_abi init_num_threads (initial_|manual_)?seed
        thread_safe_generator can_cast promote_types result_type masked\.is_masked_tensor sdpa_kernel
        \w+_flash_attention_impls? read_vitals vitals_enabled
    """,
    "it reads or changes a tensor's description, and touches no element": r"""
        (dense_|sparse_)?dim dim_order ndimension nelement numel size stride storage_offset element_size has_names
        qscheme q_(per_channel_\w+|scale|zero_point) (c?(col|row)_)?indices values requires_grad_ as_subclass set_
        sparse_resize_(and_clear_)? resize_as_sparse_ (refine_names|rename_?|align_(as|to|tensors))
    """,
    "it manages memory, files or autograd": r"""
        load save from_file module_load (untyped_)?storage storage_type (const_)?data_ptr share_memory_ pin_memory
        record_stream backward retain_grad register_(post_accumulate_grad_)?hook sparse\.as_sparse_gradcheck
    """,
    "it exchanges data with Python or another library": r"""
        tensor as_tensor asarray new new_tensor from_numpy frombuffer (from|to)_dlpack numpy tolist apply_ map2?_
    """,
    "it wraps tensors in another kind of tensor": r"""
        sparse_(coo|csr|csc|bsr|bsc|compressed)_tensor masked\.(as_)?masked_tensor
        nested\.(nested_tensor_from_jagged|narrow) causal_(upper_left|lower_right)
    """,
    "it transforms, compiles or runs functions": r"""
        compile cond while_loop vmap fork wait (and|or)_masks noop_mask sym_\w+ import_ir_module(_from_buffer)?
        parse_(ir|schema|type_comment) merge_type_from_type_comment unify_type_list
    """,
    "it is a helper of torch's own Python code": r"""
        typename classproperty prepare_multiprocessing_environment profiler_allow_cudagraph_\w+ assert_int_or_pair
        boolean_dispatch (handle|has)_torch_function\w*
    """,
    "it is one library's kernel, which a public operator chooses": r"(cudnn|miopen|mkldnn|fbgemm)_\w+",
    "it is an inner step or form of another operator": r"""
        convolution rnn_relu native_norm slice_inverse batch_norm_(backward_\w+|elemt|(gather_|update_)?stats\w*)
        (c?(col|row)_)?(indices|values)_copy index
    """,
    "it is deprecated, removed, or an older form of another": r"""
        chain_matmul range frobenius_norm nuclear_norm upsample resize resize_as reinforce eig symeig lstsq solve
        matrix_rank vander dsmm hsmm saddmm spmm create_nested_block_mask
    """,
    "it belongs to torch's deprecated quantised tensors and their observers": r"""
        quantized_\w+ empty_quantized int_repr choose_qparams_optimized fused_moving_avg_obs_fake_quant
    """,
    "it initialises weights, once before training": r"nn\.init\.\w+",
    "it needs a CUDA build with a library for sparse matrices": r"sparse\.(spsolve|to_sparse_semi_structured)",
    "it gives a jagged tensor, whose work and results opperf cannot check": r"nested\.masked_select",
}


def exclusion_of(name: str) -> str | None:
    """Return why the catalogue leaves out the function of this name, or None if there is no reason."""
    for reason, patterns in _EXCLUSIONS.items():
        if any(re.fullmatch(pattern, name) for pattern in patterns.split()):
            return reason
    return None
