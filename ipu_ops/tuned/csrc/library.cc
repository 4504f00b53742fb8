// The library's entry points. `ipu_kernel` is the one function that XLA calls.
#include "schedule.h"

#define IPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace ipu {
namespace {

void run(const XLA_FFI_CallFrame& frame) {
  std::vector<Buffer> buffers;
  buffers.reserve(frame.args.size + frame.rets.size);
  const auto add = [&](void* item) {
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(item);
    buffers.push_back({buffer->data, buffer->dtype == XLA_FFI_DataType_PRED});
  };
  std::for_each_n(frame.args.args, frame.args.size, add);
  std::for_each_n(frame.rets.rets, frame.rets.size, add);

  const auto* words = static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[0]);
  Plan plan(static_cast<const Index*>(words->data), buffers.data());
  const Team team(frame, plan.word());
  Program program(plan);
  if (program.code[0].op == Op::product) return run_product(team, Product(plan), program);
  run_program(team, program, [](Range, Range) { return Rows{}; });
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
