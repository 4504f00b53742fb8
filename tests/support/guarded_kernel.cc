// Moves each of a call's buffers to an allocation of its exact size, so that AddressSanitizer sees
// an overrun. XLA keeps its buffers side by side. Compile with -Dipu_kernel=unguarded_kernel.
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* ipu_kernel(XLA_FFI_CallFrame* frame);
#undef ipu_kernel

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* ipu_kernel(
    XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return unguarded_kernel(frame);
  std::vector<void*> items(frame->args.args, frame->args.args + frame->args.size);
  items.insert(items.end(), frame->rets.rets, frame->rets.rets + frame->rets.size);

  std::map<void*, std::vector<char>> copies;  // A result may share an operand's buffer.
  std::vector<XLA_FFI_Buffer> moved;
  moved.reserve(items.size());
  for (void*& item : items) {
    XLA_FFI_Buffer& buffer = moved.emplace_back(*static_cast<XLA_FFI_Buffer*>(item));
    const int64_t width = buffer.dtype == XLA_FFI_DataType_PRED ? 1 : 4;
    const int64_t bytes =
        std::accumulate(buffer.dims, buffer.dims + buffer.rank, width, std::multiplies());
    char* first = static_cast<char*>(buffer.data);
    buffer.data = copies.try_emplace(first, first, first + bytes).first->second.data();
    item = &buffer;
  }
  XLA_FFI_CallFrame guarded = *frame;
  guarded.args.args = items.data(), guarded.rets.rets = items.data() + frame->args.size;
  XLA_FFI_Error* error = unguarded_kernel(&guarded);
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    void* result = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i])->data;
    std::memcpy(result, copies[result].data(), copies[result].size());
  }
  return error;
}
