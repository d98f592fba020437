"""A policy as one ONNX graph, from raw observations and noise to actions in the robot's units."""
