// A CUDA driver of two cards, and cuBLAS. It numbers the cards in the opposite order to NVML, as a real one may.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static const char* visible() { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; }

static int card(int ordinal) {
    const char* name = visible();
    while (ordinal--) name = strchr(name, ',') + 1;
    return strncmp(name, "GPU-", 4) ? 1 - (*name - '0') : name[5] - '0';
}

// cupy/_libraries.py answers these, and has their prototypes. Every argument is an integer or a pointer, so each
// passes on as many words as the longest has.
#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o, T p, T q, T r, T s
#define IN_PYTHON(name) \
    int (*name##_answer)(WORDS(long)); \
    int name(WORDS(long)) { return name##_answer(WORDS()); }

extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, getenv("FAKE_NAME") ?: "Fake GPU", size), 0; }
int cuDeviceGetPCIBusId(char* bus, int size, int ordinal) { return snprintf(bus, size, "%d", card(ordinal)), 0; }
int cuDeviceGetUuid_v2(char* uuid, int ordinal) { return *uuid = card(ordinal), 0; }

int cuDeviceGetCount(int* count) {
    *count = *visible() != 0;
    for (const char* at = visible(); *at; at++) *count += *at == ',';
    return 0;
}

// A step that only sleeps counts as one that used the card, unless FAKE_NO_CONTEXT is set.
int (*cuCtxSynchronize_answer)() = [] { return 0; };
int cuCtxSynchronize() { return getenv("FAKE_NO_CONTEXT") ? 201 : cuCtxSynchronize_answer(); }

IN_PYTHON(cuLaunchKernelEx)
IN_PYTHON(cublasCreate_v2)
IN_PYTHON(cublasGetProperty)
IN_PYTHON(cublasSetMathMode)
IN_PYTHON(cublasSetStream_v2)
IN_PYTHON(cublasSetWorkspace_v2)
IN_PYTHON(cublasGemmEx)
}
