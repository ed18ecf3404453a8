// Stands in for libcuda.so.1: one GPU, described by environment variables.
#include <stdio.h>
#include <stdlib.h>

static int setting(const char* name) { return atoi(getenv(name)); }

int cuDriverGetVersion(int* version) {
  *version = setting("FAKE_CUDA_VERSION");
  return 0;
}

int cuInit(unsigned flags) {
  fputs("cuInit\n", stderr);
  return setting("FAKE_CUDA_STATUS");
}

int cuGetErrorString(int error, const char** text) {
  *text = "driver mismatch";
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "Test GPU");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int arch = setting("FAKE_CUDA_ARCH");
  *value = attribute == 75 ? arch / 10 : attribute == 76 ? arch % 10 : -1;
  return 0;
}
