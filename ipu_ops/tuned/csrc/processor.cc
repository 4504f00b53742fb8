// Built for the oldest processors, so that it can say which of the other libraries may be loaded.
extern "C" __attribute__((visibility("default"))) const char* ipu_instruction_sets() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? "avx512 avx2" : "avx2";
}
