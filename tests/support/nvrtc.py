"""python nvrtc.py OPTION... < SOURCE

Prints NVRTC's status, log and PTX as JSON. It has a process of its own, since NVRTC calls into whichever CUDA driver
is loaded, and the stand-in's cannot answer.
"""

import json
import sys

from cuda.bindings import nvrtc

if __name__ == "__main__":
    options = [each.encode() for each in sys.argv[1:]]
    _, program = nvrtc.nvrtcCreateProgram(sys.stdin.buffer.read(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log, ptx = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]), bytearray()
    nvrtc.nvrtcGetProgramLog(program, log)
    if status == 0:
        nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    print(json.dumps([int(status), log.decode(), ptx.decode()]))
