// Tells the runtime which memory each of torch's ops reads and writes, and when a block is reused.
#include <ATen/core/TensorBody.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <set>

#include "access.h"

namespace {

using rig::Span;

// Of a tensor with gaps, only this many runs are followed.
constexpr size_t MOST_RUNS = 256;

// In-place ops that do not read what they overwrite.
const std::set<std::string> OVERWRITING = {
    "aten::copy_",   "aten::fill_",    "aten::zero_",          "aten::normal_",
    "aten::uniform_", "aten::bernoulli_", "aten::_foreach_copy_", "aten::_foreach_zero_"};

void add_spans(const at::Tensor& tensor, std::vector<Span>& spans) {
  if (!tensor.defined() || !tensor.is_cuda() || tensor.layout() != at::kStrided) return;
  if (tensor.is_nested() || tensor.key_set().has(c10::DispatchKey::Python)) return;
  if (tensor.key_set().has_any(c10::functorch_transforms_ks) || !tensor.has_storage()) return;
  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || !tensor.numel()) return;
  auto base = uintptr_t(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  if (!base) return;
  size_t item = tensor.itemsize(), run = item;
  std::multimap<size_t, size_t> sizes_by_stride;
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    if (tensor.stride(dim)) sizes_by_stride.emplace(tensor.stride(dim) * item, tensor.size(dim));
  std::vector<uintptr_t> starts = {base + tensor.storage_offset() * item};
  for (auto [stride, size] : sizes_by_stride) {
    if (stride <= run && starts.size() == 1) {
      run += (size - 1) * stride;
      continue;
    }
    size_t inner = starts.size();
    for (size_t at = inner; at < std::min(inner * size, MOST_RUNS); at++)
      starts.push_back(starts[at - inner] + stride);
  }
  for (uintptr_t start : starts) spans.emplace_back(start, start + run);
}

void add_spans(const c10::IValue& value, std::vector<Span>& spans) {
  if (value.isTensor()) add_spans(value.toTensor(), spans);
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) add_spans(item, spans);
}

struct Inputs : at::ObserverContext {
  std::vector<std::vector<Span>> spans;  // for each argument
};

void watch_allocator() {
  static std::atomic<bool> watching;
  if (watching || !c10::cuda::CUDACachingAllocator::get()->initialized()) return;
  if (watching.exchange(true)) return;
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    if (entry.action_ == entry.ALLOC)
      rig::block_allocated(Span(entry.addr_, entry.addr_ + entry.size_), entry.stream_);
  });
}

std::unique_ptr<at::ObserverContext> on_entry(const at::RecordFunction& op) {
  watch_allocator();
  rig::op_begins();
  auto inputs = std::make_unique<Inputs>();
  for (const c10::IValue& input : op.inputs()) add_spans(input, inputs->spans.emplace_back());
  return inputs;
}

void on_exit(const at::RecordFunction& op, at::ObserverContext* context) {
  rig::Accesses accesses;
  auto schema = rig::op_has_launched() ? op.operator_schema() : std::nullopt;
  if (schema) {
    const auto& inputs = static_cast<Inputs*>(context)->spans;
    for (size_t at = 0; at < std::min(inputs.size(), schema->arguments().size()); at++) {
      const c10::Argument& argument = schema->arguments()[at];
      bool written = argument.alias_info() && argument.alias_info()->isWrite();
      bool read = !written || !(argument.is_out() || OVERWRITING.count(schema->name()));
      for (Span span : inputs[at]) {
        if (read) accesses.reads.push_back(span);
        if (written) accesses.writes.push_back(span);
      }
    }
    // A result that lies in an input is a view of it, or is counted above.
    std::vector<Span> results;
    for (const c10::IValue& output : op.outputs()) add_spans(output, results);
    std::set<uintptr_t> read_starts;
    for (Span span : accesses.reads) read_starts.insert(span.begin);
    for (Span span : results)
      if (!read_starts.count(span.begin)) accesses.writes.push_back(span);
  }
  rig::op_ends(op.name(), std::move(accesses));
}

const auto registered = at::addGlobalCallback(at::RecordFunctionCallback(on_entry, on_exit)
                                                  .needsInputs(true)
                                                  .needsOutputs(true)
                                                  .scopes({at::RecordScope::FUNCTION}));

}  // namespace
