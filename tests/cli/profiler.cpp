// A tool that NVTX loads as it does a profiler. It prints each range that ends, after the ranges around it.

#include <nvtx3/nvToolsExt.h>

#include <iostream>
#include <string>
#include <vector>

namespace {

thread_local std::vector<std::string> open_ranges;

int push(const char* name) {
  open_ranges.push_back(open_ranges.empty() ? name : open_ranges.back() + " > " + name);
  return static_cast<int>(open_ranges.size()) - 1;
}

int pop() {
  if (open_ranges.empty()) return -1;
  std::cerr << "range: " + open_ranges.back() + "\n";
  open_ranges.pop_back();
  return static_cast<int>(open_ranges.size());
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name.
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, nullptr) == 0) return 0;
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
#pragma GCC visibility pop
