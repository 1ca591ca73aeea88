"""Prints the GPUs that CUDA would show this process, in its order, as JSON.

It runs as a child, because a process that has asked can no longer narrow CUDA_VISIBLE_DEVICES.
"""

import ctypes
import json
import sys

NO_DEVICE = 100


def main() -> None:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, NO_DEVICE):
        sys.exit(f"CUDA did not start (driver error {status})")
    gpus = []
    for ordinal in range(count.value):
        name, bus, uuid = (ctypes.create_string_buffer(size) for size in (256, 32, 16))
        driver.cuDeviceGetName(name, len(name), ordinal)
        driver.cuDeviceGetPCIBusId(bus, len(bus), ordinal)
        driver.cuDeviceGetUuid_v2(uuid, ordinal)
        gpus.append([name.value.decode(), bus.value.decode(), uuid.raw.hex()])
    print(json.dumps(gpus))


if __name__ == "__main__":
    main()
