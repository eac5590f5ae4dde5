// The Paddle ops that programs exported by version 0.1.0 use. This table is frozen: do not add new
// ops or options to it.
#pragma once

namespace pm::binding {

struct ReleasedOp {
  const char* name;
  // The op that serves it, then its tensors and its attributes. "?" marks an optional tensor, and
  // "old:new" an attribute that the op knows by another name.
  const char* signature;
};

#define PM_LAYOUT(weight) \
  " format:" weight "_format outputs:" weight "_outputs inputs:" weight "_inputs "
#define PM_PAGED \
  "paged_attention qkv key_cache value_cache block_tables query_starts lengths rope? "

// clang-format off
constexpr ReleasedOp kReleasedOps[] = {
    {"activation_backward", "activation_backward sums y_gradient row_weights? activation gated"},
    {"add_rms_norm", "rms_norm x weight residual epsilon x_scale"},
    {"add_shared", "add_shared routed shared gate?"},
    {"attention", "attention q k v lengths? causal padding_side scale"},
    {"biased_linear", "linear x weight bias" PM_LAYOUT("weight") "activation gated float32_output"},
    {"coded_attention", PM_PAGED "scale window coded_keys:quantized_keys "
                        "coded_values:quantized_values"},
    {"combine", "combine rows weights token_rows"},
    {"dequantize_fp8", "dequantize_fp8 codes scales format dtype"},
    {"dispatch", "dispatch expert_ids expert_map? num_experts"},
    {"embedding", "embedding ids table" PM_LAYOUT("table") "scale dtype"},
    {"embedding_shard", "embedding ids table" PM_LAYOUT("table") "scale dtype first_id vocabulary"},
    {"fused_moe", "fused_moe x weights expert_ids gate_up down expert_map? gate_up_format "
                  "gate_up_outputs gate_up_inputs down_format down_outputs down_inputs "
                  "activation gated"},
    {"fused_moe_backward", "fused_moe_backward x weights expert_ids gate_up down expert_map? "
                           "y_gradient activation gated"},
    {"grouped_matmul", "grouped_matmul x weight offsets row_tokens?" PM_LAYOUT("weight")
                       "activation gated"},
    {"grouped_outer", "grouped_outer left right offsets left_tokens? right_tokens?"},
    {"head_linear", "head_linear x weight" PM_LAYOUT("weight")},
    {"latent_attention", "latent_attention q_latent q_rope latent k_rope cache block_tables "
                         "query_starts lengths rope scale"},
    {"linear", "linear x weight bias?" PM_LAYOUT("weight") "activation gated float32_output"},
    {"pack_fp8_rows", "pack packed weight scales" PM_LAYOUT("packed") "first_row"},
    {"pack_rows", "pack packed weight" PM_LAYOUT("packed") "first_row"},
    {"paged_attention", PM_PAGED "scale"},
    {"qk_norm", "qk_norm qkv q_weight k_weight heads kv_heads epsilon"},
    {"quantize_fp8", "quantize_fp8 x scales? format"},
    {"rms_norm", "rms_norm x weight epsilon"},
    {"rope_table", "rope_table positions frequencies scale"},
    {"route", "route logits bias? top_k scoring renormalize scale groups top_groups group_top"},
    {"sample", "sample logits temperature? top_k? top_p? seeds? repetition_penalty? history?"},
    {"tally", "tally expert_ids counts"},
    {"token_ranks", "token_ranks expert_ids expert_ranges"},
    {"transposed_matmul", "transposed_matmul x weight offsets row_tokens?"},
    {"windowed_attention", PM_PAGED "scale window"},
};
// clang-format on

}  // namespace pm::binding
