"""The engines `openvino` and `openvino-bf16`.

OpenVINO loads the packed ONNX graph, and computes wrong states from it where a batch has several
lengths. So the graphs here are written from the `Network`, and have no loop and no branch.
"""
