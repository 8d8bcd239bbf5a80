// A stand-in for libnvidia-ml with three devices. FAIL_<function>=<code> makes that function fail.

#include <stdio.h>
#include <stdlib.h>

static int result(const char* variable) { return getenv(variable) ? atoi(getenv(variable)) : 0; }

int nvmlInitWithFlags(unsigned flags) { return result("FAIL_INIT"); }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 3;
  return result("FAIL_COUNT");
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) {
  *handle = index + 1;
  return index == 1 ? result("FAIL_HANDLE") : 0;
}

int nvmlDeviceGetUUID(size_t handle, char* uuid, unsigned length) {
  snprintf(uuid, length, "GPU-%zu", handle - 1);
  return result("FAIL_UUID");
}

const char* nvmlErrorString(int code) { return "Other"; }
