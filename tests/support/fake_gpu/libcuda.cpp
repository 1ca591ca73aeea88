// A CUDA driver of two cards. It numbers them in the opposite order to NVML, as a real one may.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static const char* visible() { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; }
static int card(int ordinal) { return 1 - (visible()[2 * ordinal] - '0'); }

extern "C" {
int cuInit(unsigned) { return 0; }
int cuCtxSynchronize() { return getenv("FAKE_NO_CONTEXT") ? 201 : 0; }
int cuDeviceGetCount(int* count) { return *count = (strlen(visible()) + 1) / 2, 0; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Fake GPU"), 0; }
int cuDeviceGetPCIBusId(char* bus, int size, int ordinal) { return snprintf(bus, size, "%d", card(ordinal)), 0; }
int cuDeviceGetUuid_v2(char* uuid, int ordinal) { return *uuid = card(ordinal), 0; }
}
