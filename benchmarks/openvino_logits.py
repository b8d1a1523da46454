"""OpenVINO's logits, with float32 activations. It runs in the peers' environment.

usage: python openvino_logits.py MODEL_FOLDER IDS.npy LOGITS.npy
"""

import sys

import numpy
import openvino

folder, ids_file, logits_file = sys.argv[1:]
exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", exact)
windows = []
for ids in numpy.load(ids_file)[:, None]:
    inputs = {
        "input_ids": ids,
        "attention_mask": numpy.ones_like(ids),
        "position_ids": numpy.arange(ids.shape[1])[None],
        "beam_idx": numpy.zeros(1, numpy.int32),
    }
    windows.append(model.create_infer_request().infer(inputs)["logits"][0])
numpy.save(logits_file, windows)
