// The library's entry points. `ipu_kernel` is the one function that XLA calls.
#include <sys/mman.h>

#include <numeric>

#include "scan.h"
#include "schedule.h"

#define IPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace ipu {
namespace {

const XLA_FFI_Buffer& as_buffer(void* item) { return *static_cast<const XLA_FFI_Buffer*>(item); }

// XLA maps a large program's temporary memory anew for each run. With small pages, the faults take
// a tenth of the time, and more of it goes to misses in the processor's cache of addresses.
void use_huge_pages(const XLA_FFI_CallFrame& frame) {
  constexpr Index kHugePage = 2 << 20;
  std::for_each_n(frame.rets.rets, frame.rets.size, [&](void* item) {
    const XLA_FFI_Buffer& result = as_buffer(item);
    const Index bytes =
        std::accumulate(result.dims, result.dims + result.rank, Index{4}, std::multiplies());
    const auto is_reused = [&](void* operand) { return as_buffer(operand).data == result.data; };
    if (bytes < kHugePage / 4) return;
    if (std::any_of(frame.args.args, frame.args.args + frame.args.size, is_reused)) return;
    const Index address = reinterpret_cast<Index>(result.data);
    const Index first = address / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), round_up(address + bytes, kHugePage) - first,
            MADV_HUGEPAGE);
  });
}

void run(const XLA_FFI_CallFrame& frame) {
  use_huge_pages(frame);
  if (frame.attrs.size == 0) return;  // The call only allocates its results.
  std::vector<Buffer> buffers;
  buffers.reserve(2 * (frame.args.size + frame.rets.size));
  const auto add = [&](void* item) {
    buffers.push_back({as_buffer(item).data, as_buffer(item).dtype == XLA_FFI_DataType_PRED});
  };
  std::for_each_n(frame.args.args, frame.args.size, add);
  std::for_each_n(frame.rets.rets, frame.rets.size, add);

  const auto* words = static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[0]);
  Plan plan(static_cast<const Index*>(words->data), buffers);
  const Team team(frame, plan.word());
  if (plan.word()) return run_scan(team, Scan(plan));
  for (Index count = plan.word(); count > 0; --count) buffers.push_back(plan.window());
  const Index units = plan.word();
  std::vector<Stage> stages = plan.list<Stage>();
  run_stages(team, stages, units);
}

}  // namespace
}  // namespace ipu

IPU_EXPORT XLA_FFI_Error* ipu_kernel(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    ipu::run(*frame);
    return nullptr;
  } catch (const std::bad_alloc&) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                    "Out of memory in a CPU kernel.",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

// The names of the operations, in the order of their numbers.
IPU_EXPORT const char* ipu_operations() {
#define IPU_NAME(name, ...) #name " "
  return IPU_ELEMENTWISE(IPU_NAME) IPU_STRUCTURAL(IPU_NAME);
}
