"""Runs one multiply with ctypes alone, since importing torch under qemu takes minutes.

usage: multiply_without_torch.py LIBRARY STRUCTS_PY FOLDER
"""

import ctypes
import runpy
import sys
from pathlib import Path

library, structs, folder = ctypes.CDLL(sys.argv[1]), runpy.run_path(sys.argv[2]), Path(sys.argv[3])
matrix = structs["Matrix"].from_buffer_copy((folder / "matrix").read_bytes())
weight, inputs = (
    ctypes.create_string_buffer((folder / n).read_bytes()) for n in ("weight", "inputs")
)
offset = matrix.panels - matrix.input_scale
matrix.input_scale = ctypes.addressof(weight) + 64
matrix.panels = matrix.input_scale + offset
tokens = len(inputs) // 4 // matrix.columns
output = (ctypes.c_float * (tokens * matrix.rows))()
library.lowbit_linear(0, 2, ctypes.byref(matrix), inputs, ctypes.c_int64(tokens), output)
(folder / "output").write_bytes(bytes(output))
library.lowbit_isa_name.restype = ctypes.c_char_p
print(library.lowbit_isa_name(0).decode())
