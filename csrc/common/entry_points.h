// The kernels that each back end defines, as overloads that backend_table.h collects.
#pragma once

#include "kernels.h"

namespace PM_SCOPE {

size_t packed_bytes(WeightFormat format, int64_t outputs, int64_t inputs);

template <class Args>
size_t workspace_bytes(const Args&) {
  return 0;
}
size_t workspace_bytes(const MatmulArgs& args);
size_t workspace_bytes(const FusedMoeArgs& args);
size_t workspace_bytes(const PagedAttentionArgs& args);
size_t workspace_bytes(const LatentAttentionArgs& args);
size_t workspace_bytes(const AttentionArgs& args);
size_t workspace_bytes(const SampleArgs& args);

void run(const PackArgs& args, void* workspace, void* stream);
void run(const ToFp8Args& args, void* workspace, void* stream);
void run(const FromFp8Args& args, void* workspace, void* stream);
void run(const MatmulArgs& args, void* workspace, void* stream);
void run(const WeightGradientArgs& args, void* workspace, void* stream);
void run(const ActivationGradientArgs& args, void* workspace, void* stream);
void run(const RmsNormArgs& args, void* workspace, void* stream);
void run(const QkNormArgs& args, void* workspace, void* stream);
void run(const AddSharedArgs& args, void* workspace, void* stream);
void run(const EmbeddingArgs& args, void* workspace, void* stream);
void run(const RouteArgs& args, void* workspace, void* stream);
void run(const DispatchArgs& args, void* workspace, void* stream);
void run(const TokenRanksArgs& args, void* workspace, void* stream);
void run(const TallyArgs& args, void* workspace, void* stream);
void run(const CombineArgs& args, void* workspace, void* stream);
void run(const FusedMoeArgs& args, void* workspace, void* stream);
void run(const RopeTableArgs& args, void* workspace, void* stream);
void run(const PagedAttentionArgs& args, void* workspace, void* stream);
void run(const LatentAttentionArgs& args, void* workspace, void* stream);
void run(const AttentionArgs& args, void* workspace, void* stream);
void run(const SampleArgs& args, void* workspace, void* stream);

}  // namespace PM_SCOPE
